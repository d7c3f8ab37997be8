name: fuel
description: Appends each day's sales at the fuel pump.
expect: {max_age: 26h}
schedule: {every: 24h, enabled: true}
steps:
  - id: load
    copy:
      from: {connection: inbox, path: fuel-*.csv}
      to: {connection: warehouse, table: fuel}
      incremental: {files: true}
