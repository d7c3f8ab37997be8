"""Reports how a target table differs from its source, and why."""
