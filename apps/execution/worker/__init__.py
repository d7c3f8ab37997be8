"""What a worker does: claim a node, run its step, and recover the work of a lost worker."""
