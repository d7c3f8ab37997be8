from django.db import models


class Action(models.TextChoices):
    """What a role can be granted on a workflow type."""

    VIEW = "view"
    VIEW_OBJECTS = "view_objects", "View objects"  # definitions, SQL and rejected values
    RUN = "run"
    STOP = "stop"
    RESET = "reset"
    EDIT = "edit"
    DELETE = "delete"


READING = frozenset({Action.VIEW, Action.VIEW_OBJECTS})
