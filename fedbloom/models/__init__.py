"""The models that have a name, and how they start from given weights."""
