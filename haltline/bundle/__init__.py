"""What calibration hands to the server, and the policies in it."""
