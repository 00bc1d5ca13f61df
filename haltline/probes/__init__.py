"""Probe placement, the attention read and the readouts. No I/O."""
