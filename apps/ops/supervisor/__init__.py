"""Towpath's long-running processes, and the supervisor that starts and stops them together."""
