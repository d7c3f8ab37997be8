name: forecast-by-hand
description: Writes the same table as forecast, so each waits for the other.
steps:
  - id: enter
    sql:
      connection: planning
      writes: [forecast]
      run: |
        CREATE TABLE IF NOT EXISTS forecast (made_at TIMESTAMP, orders INTEGER);
        INSERT INTO forecast VALUES (CURRENT_TIMESTAMP, 250);
