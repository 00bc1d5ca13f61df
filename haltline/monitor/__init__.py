"""From frames to verdicts: signals, rules, the session and the budget. No I/O and no vLLM."""
