"""Code shared by the file store connectors."""
