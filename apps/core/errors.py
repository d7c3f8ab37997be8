class Refused(Exception):
    """A service will not do what it was asked. The message tells the user why, and what to try."""


class Invalid(Refused):
    """The request itself is wrong, so repeating it later would not help."""
