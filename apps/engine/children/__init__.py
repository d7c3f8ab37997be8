"""Loads the arrays of a copy's records into child tables, in the transaction that loads the records."""
