"""File formats: reading them as people save them, and writing them."""
