"""The services that act on runs and workflows. Each checks the permission and writes the audit entry."""
