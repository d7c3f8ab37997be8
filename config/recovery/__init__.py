"""Backups, and making a restored site safe to start."""
