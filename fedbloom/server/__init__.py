"""fedbloom's own ServerApp: the rounds of one experiment."""
