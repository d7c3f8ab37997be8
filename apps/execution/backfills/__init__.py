"""Back-fills: running a workflow once for each day of a range, and knowing which days are loaded."""
