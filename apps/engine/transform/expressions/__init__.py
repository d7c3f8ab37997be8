"""SQL expressions over a row, which DuckDB evaluates. It is imported only when one is met."""
