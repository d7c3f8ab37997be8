"""Tasks and commands: what the site installed, and running it in a child process."""
