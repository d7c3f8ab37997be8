"""Noticing that the portal's database is an older copy, and making it safe to start on."""
