"""What a person can do to a run or a workflow. Each checks the permission and writes the audit entry."""
