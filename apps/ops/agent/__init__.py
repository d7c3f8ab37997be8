"""A remote agent: the engine and an HTTP client. It imports neither Django nor Celery."""
