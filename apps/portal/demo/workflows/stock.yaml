name: stock
description: Loads the stockroom's sheet, which people fill in by hand.
expect: {max_age: 26h}
steps:
  - id: sheet
    copy:
      from: {connection: inbox, path: stock.csv}
      to: {connection: warehouse, table: stock, mode: replace}
  - id: reorder
    sql:
      connection: warehouse
      writes: [reorder]
      run: |
        CREATE TABLE IF NOT EXISTS reorder (sku TEXT PRIMARY KEY, on_hand INTEGER);
        DELETE FROM reorder;
        INSERT INTO reorder SELECT sku, "On hand" FROM stock WHERE "On hand" < 30;
