"""The deployment kit: Flower's SuperLink behind a proxy, and a SuperNode at each site."""
