name: regional-report
description: Writes one region's orders to a file. The nightly workflow calls it for each region.
parameters:
  region: {type: text, default: north}
steps:
  - id: export
    copy:
      from:
        connection: warehouse
        query: SELECT orders.* FROM orders JOIN customers ON customers.id = customer_id WHERE region = :region
      to: {connection: inbox, path: "orders-{{ params.region }}.csv", mode: replace}
