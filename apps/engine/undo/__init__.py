"""Records what a load changed, in its target, and reverts the load."""
