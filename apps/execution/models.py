from django.db import models

from apps.connections.models import Connection


class Errand(models.Model):
    """A question that a page has put to a worker. The row lasts only until it is answered."""

    connection = models.ForeignKey(Connection, models.CASCADE, related_name="+")
    agent = models.CharField(max_length=100)
    question = models.CharField(max_length=200)
    arguments = models.JSONField()
    asked_at = models.DateTimeField(auto_now_add=True)
    is_taken = models.BooleanField(default=False)
    reply = models.TextField(blank=True)  # JSON, as text: a value from a source may hold what jsonb refuses

    def __str__(self) -> str:
        return self.question
