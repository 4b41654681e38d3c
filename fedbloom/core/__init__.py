"""One round, with no transport in it. NumPy only."""
