from django.db import models


class Orphan(models.Model):
    """A stored file that no record names, yet or any more. The row lasts until it is kept or deleted."""

    name = models.CharField(max_length=200, db_index=True)  # a folder's ends with a slash
    delete_at = models.DateTimeField()

    def __str__(self) -> str:
        return self.name


class Hold(models.Model):
    """While one lasts, no stored file is deleted. It ends by itself if its process is killed."""

    until = models.DateTimeField()

    def __str__(self) -> str:
        return f"Until {self.until}"
