"""What the connectors of file stores share."""
