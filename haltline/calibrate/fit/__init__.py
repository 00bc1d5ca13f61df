"""From collected samples to readouts and their shares of the budget."""
