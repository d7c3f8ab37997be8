import io
import re
from zipfile import ZIP_DEFLATED, ZipFile

import xlsxwriter


def save(rows, *, at=(0, 0), finish=lambda book, sheet: None, **options):
    stream = io.BytesIO()
    options |= {"in_memory": True, "default_date_format": "dd/mm/yyyy hh:mm"}
    with xlsxwriter.Workbook(stream, options) as book:
        sheet = book.add_worksheet("Data")
        for index, row in enumerate(rows):
            sheet.write_row(at[0] + index, at[1], row)
        finish(book, sheet)
    return {"a.xlsx": stream.getvalue()}


def rewrite(files, pattern, replacement):
    stream = io.BytesIO()
    with ZipFile(io.BytesIO(files["a.xlsx"])) as old, ZipFile(stream, "w", ZIP_DEFLATED) as new:
        for name in old.namelist():
            new.writestr(name, re.sub(pattern, replacement, old.read(name)))
    return {"a.xlsx": stream.getvalue()}
