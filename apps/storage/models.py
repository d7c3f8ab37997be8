from django.db import models


class Orphan(models.Model):
    """A stored file that no record refers to. The row lasts until the file is kept or deleted."""

    name = models.CharField(max_length=200, db_index=True)  # a folder's ends with a slash
    delete_at = models.DateTimeField()

    def __str__(self) -> str:
        return self.name


class Hold(models.Model):
    """A period in which no stored file is deleted. It expires if the process that took it is killed."""

    until = models.DateTimeField()

    def __str__(self) -> str:
        return f"Until {self.until}"
