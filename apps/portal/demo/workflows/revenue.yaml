name: revenue
type: warehouse
description: Sums each day's takings by region.
parameters:
  since: {type: date, default: 2026-01-01, description: The first day to export.}
steps:
  - id: by-day
    sql:
      connection: warehouse
      writes: [revenue]
      run: |
        CREATE TABLE IF NOT EXISTS revenue (day DATE, region TEXT, cents INTEGER, PRIMARY KEY (day, region));
        DELETE FROM revenue;
        INSERT INTO revenue
        SELECT date(ordered_at), region, sum(quantity * CAST(round(price * 100) AS INTEGER))
        FROM orders
        JOIN customers ON customers.id = customer_id
        JOIN prices USING (sku)
        GROUP BY 1, 2;
  - id: share
    copy:
      from: {connection: warehouse, query: "SELECT * FROM revenue WHERE day >= :since"}
      to: {connection: inbox, path: revenue.parquet, mode: replace}
