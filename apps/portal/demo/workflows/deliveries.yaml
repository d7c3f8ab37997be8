name: deliveries
description: Appends each new file from the carrier once, and sets its bad rows aside.
expect: {max_age: 26h}
steps:
  - id: parcels
    copy:
      from: {connection: inbox, path: deliveries-*.csv}
      to: {connection: warehouse, table: deliveries}
      incremental: {files: true}
      max_error_percent: 5
