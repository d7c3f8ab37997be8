name: berths
description: Replaces the list of berths with the harbour office's daily export.
expect: {max_age: 26h}
schedule: {every: 24h, enabled: true}
steps:
  - id: load
    copy:
      from: {connection: inbox, path: berths.csv}
      to: {connection: warehouse, table: berths, mode: replace}
