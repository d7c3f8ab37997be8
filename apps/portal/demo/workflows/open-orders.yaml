name: open-orders
description: Counts the shop's open orders every minute.
schedule: {every: 1m, enabled: true}
steps:
  - id: count
    copy:
      from:
        connection: shop
        query: SELECT CURRENT_TIMESTAMP AS counted_at, count(*) AS orders FROM orders WHERE status = 'open'
      to: {connection: warehouse, table: open_orders}
