"""Second opinions on what is in doubt."""
