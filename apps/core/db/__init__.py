"""Helpers for the portal's own database."""
