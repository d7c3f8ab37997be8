"""Whether each workflow's data is fresh and right, and why not."""
