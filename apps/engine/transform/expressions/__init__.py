"""Evaluates SQL expressions over rows with DuckDB, which is imported only when one is used."""
