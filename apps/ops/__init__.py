"""Running a site: the `towpath` command, its processes, backups, key rotation and retention."""
