"""Start workflows once the inputs that their `after` names have new data."""
