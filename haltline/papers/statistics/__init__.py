"""Statistics on plain arrays, with no knowledge of models or bundles."""
