"""Reads a data set into arrays."""
