"""Detect that the portal's database is an older copy, and make it safe to start on."""
