"""Everything that touches tenants' data. Plain Python: it knows neither Django nor Celery."""
