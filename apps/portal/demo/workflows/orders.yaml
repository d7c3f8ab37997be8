name: orders
description: Brings the shop's customers and orders, and the supplier's prices, into the warehouse.
expect: {max_age: 26h}
undo: 3
steps:
  - id: customers
    copy:
      from: {connection: shop, table: customers}
      to: {connection: warehouse, table: customers, mode: merge}
  - id: orders
    copy:
      from: {connection: shop, table: orders}
      to: {connection: warehouse, table: orders, mode: merge}
      incremental: {column: updated_at}
  - id: prices
    needs: []
    copy:
      from: {connection: inbox, path: prices.csv}
      to: {connection: warehouse, table: prices, mode: merge, key: [sku]}
