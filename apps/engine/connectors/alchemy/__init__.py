"""Any other database, read through the SQLAlchemy dialect that the site installed."""
