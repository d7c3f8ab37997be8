"""ClickHouse, over HTTP. It has no transactions, so a write is staged and then published."""
