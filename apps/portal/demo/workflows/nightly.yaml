name: nightly
description: Waits for the bank's rates, reports on each region, and notes a file that never came.
parameters:
  month_end: {type: boolean, default: false, description: Also keep a copy of the orders.}
steps:
  - id: rates
    retries: 2
    retry_delay: 1s
    copy:
      from: {connection: inbox, path: rates.csv}
      to: {connection: warehouse, table: rates, mode: replace}
  - id: regions
    for_each: {items: [north, south, east, west], as: region, parallel: 2}
    workflow: {name: regional-report, parameters: {region: "{{ region }}"}}
  - id: month-end
    if: params.month_end
    copy:
      from: {connection: warehouse, table: orders}
      to: {connection: inbox, path: orders-at-month-end.parquet, mode: replace}
  - id: returns
    needs: [regions]
    ignore_errors: true
    copy:
      from: {connection: inbox, path: returns.csv}
      to: {connection: warehouse, table: returns, mode: replace}
    on_error:
      - id: note
        sql:
          connection: warehouse
          writes: [incidents]
          run: |
            CREATE TABLE IF NOT EXISTS incidents (noted_at TIMESTAMP, what TEXT);
            INSERT INTO incidents VALUES (CURRENT_TIMESTAMP, 'The returns could not be loaded');
