"""What the API process adds to vLLM: routes, wire forms, limits, metrics and logs."""
