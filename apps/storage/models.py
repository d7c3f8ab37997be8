from django.db import models


class Orphan(models.Model):
    """A stored file that no record names, yet or any more. The row lasts until it is kept or deleted."""

    name = models.CharField(max_length=200, db_index=True)  # a folder's ends with a slash
    delete_at = models.DateTimeField()

    def __str__(self) -> str:
        return self.name
