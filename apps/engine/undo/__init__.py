"""Keeping what a load changed, in its target, and taking the load back."""
