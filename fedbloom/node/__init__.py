"""fedbloom's own ClientApp: a node, and the clients that it hosts."""
