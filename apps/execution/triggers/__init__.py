"""What starts a run without a person."""
