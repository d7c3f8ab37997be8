"""Reads one stream of a Singer tap that the site installed."""
