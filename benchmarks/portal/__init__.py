"""The portal on a big site: its pages, lists, exports and periodic duties."""
