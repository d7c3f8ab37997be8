from django.db import models


class Status(models.TextChoices):
    """The state of a run or a node."""

    QUEUED = "queued"
    WAITING = "waiting"  # for a lock or a file
    RUNNING = "running"
    RUNNING_ERROR = "running_error"  # some nodes have failed, and others are still active
    STOPPING = "stopping"
    SUCCESS = "success"
    WARNING = "warning"
    FAILED = "failed"
    ERROR = "error"  # Towpath could not run it, or cannot know how it ended
    CANCELLED = "cancelled"
    SKIPPED = "skipped"
    NO_WORK = "no_work"


class UndoStatus(models.TextChoices):
    """What is shown in place of Success or Warning once Undo has taken the rows back."""

    UNDONE = "undone"
    PARTLY_UNDONE = "partly_undone", "Partly undone"  # in only some of its connections


DISPLAY_CHOICES = [*Status.choices, *UndoStatus.choices]
LABELS = dict(DISPLAY_CHOICES)

ACTIVE = (Status.QUEUED, Status.WAITING, Status.RUNNING, Status.RUNNING_ERROR, Status.STOPPING)
SUCCEEDED = (Status.SUCCESS, Status.WARNING)
ENDED_WELL = (*SUCCEEDED, Status.NO_WORK)
ENDED_BADLY = (Status.FAILED, Status.ERROR)
TROUBLED = (*ENDED_BADLY, Status.RUNNING_ERROR)

# The error code of a node whose worker was lost, where nothing says whether it committed.
OUTCOME_UNKNOWN = "outcome_unknown"
STILL_ACTIVE = "still_active"  # the code of a slot that was skipped because an earlier run had not ended
