"""What becomes of a decision: metrics, drift and the log."""
