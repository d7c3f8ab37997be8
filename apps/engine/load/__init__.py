"""The parts of a copy that are the same for every source and target."""
