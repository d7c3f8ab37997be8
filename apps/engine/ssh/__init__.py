"""Signing in to SSH servers, and tunnels through bastions."""
