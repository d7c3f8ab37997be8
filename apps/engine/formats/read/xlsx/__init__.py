"""Streams the cells of an Excel workbook, with each number as it is stored."""
