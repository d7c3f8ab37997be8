"""Site operations: the `towpath` command, its processes, backups, key rotation and retention."""
