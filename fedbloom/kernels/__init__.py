"""Faster ways to the same result, chosen by what a model computes."""
