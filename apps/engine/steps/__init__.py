"""One module for each kind of step, with `run` and `find_tables`."""
