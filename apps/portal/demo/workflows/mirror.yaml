name: mirror
description: Keeps a copy of the shop's whole database equal to it, new tables and columns included.
undo: 3
steps:
  - id: shop
    replicate:
      from: {connection: shop, except: ["*_tmp"]}
      to: {connection: replica}
