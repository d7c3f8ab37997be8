"""DuckDB, which runs inside the process that opens its file."""
