"""Turns numbers, dates and truth values as people write them into text that a cast understands."""
