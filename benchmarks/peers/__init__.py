"""The tools that Towpath is compared with, each in an environment of its own. See docs/comparison.md."""
