"""Tasks and commands: what the site installed, and the scripts and environment of their processes."""
