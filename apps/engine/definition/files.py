"""The keys that say how to read a file. Each settles something that a file may leave open."""

import io
from typing import Annotated, Literal

from pydantic import Field, field_validator

from apps.engine.definition.base import Spec, Text

RowCount = Annotated[int, Field(ge=0, le=100)]
DecimalMark = Literal[".", ","]
DateOrder = Literal["dmy", "mdy", "ymd"]


class FileOptions(Spec):
    format: Literal["csv", "tsv"] | None = None
    """The kind of file, where its name does not say."""

    encoding: str = "utf-8-sig"
    """How the text is encoded, such as cp1252 or utf-16. The default is UTF-8."""

    separator: str | None = None
    """The character between fields, or `tab`. By default it is worked out from the file."""

    quoting: bool = True
    """False where double quotes are ordinary characters and never enclose a field."""

    header_line: Annotated[int, Field(ge=0, le=1000)] | None = None
    """The line on which the header starts, or 0 where there is none. By default it is worked out."""

    header_rows: Annotated[int, Field(ge=1, le=5)] = 1
    """How many rows the header takes. Their texts are joined with spaces to name each column."""

    column_names: tuple[Text, ...] | None = None
    """Names for the file's columns, in order, to use instead of the header's."""

    skip_rows: RowCount | None = None
    """How many rows just below the header are not data, such as units. 0 says that the first row is data."""

    footer_rows: RowCount | None = None
    """How many rows at the end are not data, such as totals. 0 says that the last row is data."""

    decimal_mark: DecimalMark | None = None
    """Whether one and a half is 1.5 or 1,5. By default each column's values decide."""

    date_order: DateOrder | None = None
    """Whether 03/04/2024 is in April (dmy) or March (mdy). By default each column's values decide."""

    first_year: Annotated[int, Field(ge=1000, le=9900)] | None = None
    """The earliest year that two digits can mean. With 1950, 49 is 2049 and 50 is 1950."""

    null_values: tuple[str, ...] | None = None
    """The spellings of NULL in every column. By default NA, NULL and the like count only outside text."""

    @field_validator("encoding")
    @classmethod
    def check_encoding(cls, encoding: str) -> str:
        try:
            io.TextIOWrapper(io.BytesIO(), encoding=encoding)
        except (LookupError, ValueError):
            raise ValueError("This is not a known text encoding. Try utf-8, cp1252 or utf-16.") from None
        return encoding

    @field_validator("separator")
    @classmethod
    def check_separator(cls, separator: str | None) -> str | None:
        if separator in ("tab", "\\t"):
            return "\t"
        if separator is not None and (len(separator) != 1 or separator in '"\r\n\0'):
            raise ValueError("A separator is `tab` or one character other than a quote or a line break.")
        return separator
