"""Lists the tables of a replicate step, and follows changes of their schemas."""
