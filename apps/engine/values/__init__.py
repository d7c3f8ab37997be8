"""Values in their canonical text: casting them between columns, and to and from typed data."""
