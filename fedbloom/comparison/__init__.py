"""Runs algorithms side by side, and reports on them."""
