from django.db import models


class CacheEntry(models.Model):
    """The table of Django's database cache, where all processes count attempts and record used codes."""

    cache_key = models.CharField(max_length=255, primary_key=True)
    value = models.TextField()
    expires = models.DateTimeField(db_index=True)

    def __str__(self) -> str:
        return self.cache_key
