"""Suspend, resume and delete a tenant. These are in the top layer because they touch every app's rows."""
