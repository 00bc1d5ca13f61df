"""The logit margin and the rules that turn scores into verdicts. No I/O."""
