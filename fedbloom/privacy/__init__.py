"""The parts of a round that protect its clients: noise and masks."""
