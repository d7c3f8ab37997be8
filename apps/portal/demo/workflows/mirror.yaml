name: mirror
description: Keeps a copy of the shop's tables equal to them, new tables and columns included.
expect: {max_age: 26h}
undo: 3
steps:
  - id: shop
    replicate:
      from: {connection: shop, except: [orders, "*_tmp"]}   # orders has a workflow of its own
      to: {connection: replica}
