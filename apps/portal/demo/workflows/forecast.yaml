name: forecast
description: A slow one to stop. While it runs, start forecast-by-hand and look at Locks.
steps:
  - id: simulate
    sql:
      connection: planning
      writes: [forecast]
      run: |
        CREATE TABLE IF NOT EXISTS forecast (made_at TIMESTAMP, orders INTEGER);
        INSERT INTO forecast
        WITH RECURSIVE trial (n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM trial WHERE n < 300000000)
        SELECT CURRENT_TIMESTAMP, round(avg(abs(random() % 500))) FROM trial;
