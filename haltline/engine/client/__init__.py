"""The engine, as the API process and the offline jobs use it."""
