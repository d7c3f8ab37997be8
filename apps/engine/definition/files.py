"""The keys that say how to read a file, where it leaves something open, and how to write one."""

import io
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, PrivateAttr, field_validator

from apps.engine.columns import fold_name
from apps.engine.definition.base import Spec, Text
from apps.engine.definition.placeholders import LIST_OR_PLACEHOLDER

MAX_FLATTENED_DEPTH = 10
SEPARATOR = "__"  # between the keys in a flattened column's name
KeyPath = tuple[str, ...]  # the folded keys that lead into a JSON record

RowCount = Annotated[int, Field(ge=0, le=100)]
DecimalMark = Literal[".", ","]
DateOrder = Literal["dmy", "mdy", "ymd"]

_ALIASES = {"ndjson": "jsonl", "pq": "parquet", "xlsm": "xlsx"}


def is_gzipped(path: str) -> bool:
    return path.lower().endswith(".gz")


def find_format(path: str) -> str:
    """Return the format that a file's extension implies."""
    extension = path.lower().removesuffix(".gz").rpartition(".")[2]
    return _ALIASES.get(extension, extension)


def _check_separator(separator: str | None) -> str | None:
    if separator in ("tab", "\\t"):
        return "\t"
    if separator is not None and (len(separator) != 1 or separator in '"\r\n\0'):
        raise ValueError("A separator is `tab` or one character other than a quote or a line break.")
    return separator


Separator = Annotated[str | None, AfterValidator(_check_separator)]


def split_keys(text: str) -> KeyPath:
    return tuple(map(fold_name, text.split(".")))


def _list_one_object(value: Any) -> Any:
    is_switch = isinstance(value, str) and value.lower() in ("true", "false", "yes", "no", "on", "off")
    return [value] if isinstance(value, str) and not is_switch else value


Flatten = Annotated[bool | tuple[Text, ...], BeforeValidator(_list_one_object)]


@dataclass(frozen=True)
class ReadHints:
    """What a copy tells the reader of its JSON records. These are not keys of a definition."""

    whole: frozenset[KeyPath] = frozenset()  # what `flatten` leaves alone, since a child table takes it
    # The columns of earlier loads. If no record has one that `flatten` made, it is read as NULL.
    known: tuple[str, ...] = ()
    pads_all: bool = False  # any of `known` is


class FileOptions(Spec):
    format: Literal["csv", "tsv", "jsonl", "json", "parquet", "xlsx"] | None = None
    """The kind of file, where its name does not say."""

    sheet: Annotated[Text, Field(coerce_numbers_to_str=True)] | None = None
    """The name of the workbook's sheet to read. By default it is the only one that holds anything."""

    records: Text | None = None
    """The key under which a JSON file keeps its array of records, such as `data` or `result.items`."""

    flatten: Flatten = False
    """True to make columns, such as `customer__id`, of all nested JSON objects. Or the objects' keys."""

    encoding: str = "utf-8-sig"
    """How the text is encoded, such as cp1252 or utf-16. The default is UTF-8."""

    separator: Separator = None
    """The character between fields, or `tab`. By default it is worked out from the file."""

    quoting: bool = True
    """False where double quotes are ordinary characters and never enclose a field."""

    header_line: Annotated[int, Field(ge=0, le=10_000)] | None = None
    """The line on which the header starts, or 0 where there is none. By default it is worked out."""

    header_rows: Annotated[int, Field(ge=1, le=5)] = 1
    """How many rows the header takes. Their texts are joined with spaces to name each column."""

    column_names: Annotated[tuple[Text, ...] | None, LIST_OR_PLACEHOLDER] = None
    """Names for the file's columns, in order, to use instead of the header's."""

    skip_rows: RowCount | None = None
    """How many rows just below the header are not data, such as units. 0 says that the first row is data."""

    footer_rows: RowCount | None = None
    """How many rows at the end are not data, such as totals. 0 says that the last row is data."""

    empty_rows: Literal["skip", "load"] | None = None
    """Whether a row that holds no value is data. By default it is only if Towpath wrote the file there."""

    decimal_mark: DecimalMark | None = None
    """Whether one and a half is 1.5 or 1,5. By default each column's values decide."""

    date_order: DateOrder | None = None
    """Whether 03/04/2024 is in April (dmy) or March (mdy). By default each column's values decide."""

    first_year: Annotated[int, Field(ge=1000, le=9900)] | None = None
    """The earliest year that two digits can mean. With 1950, 49 is 2049 and 50 is 1950."""

    null_values: Annotated[tuple[str, ...] | None, LIST_OR_PLACEHOLDER] = None
    """The texts that mean NULL in every column. By default NA, NULL and the like count only outside text."""

    _hints: ReadHints = PrivateAttr(ReadHints())

    @property
    def hints(self) -> ReadHints:
        return self._hints

    def with_hints(self, **changes: Any) -> Self:
        copy = self.model_copy()
        copy._hints = replace(self._hints, **changes)
        return copy

    @field_validator("encoding")
    @classmethod
    def check_encoding(cls, encoding: str) -> str:
        try:
            io.TextIOWrapper(io.BytesIO(), encoding=encoding)
        except (LookupError, ValueError):
            raise ValueError("This is not a known text encoding. Try utf-8, cp1252 or utf-16.") from None
        return encoding


class FileTargetOptions(Spec):
    format: Literal["csv", "tsv", "jsonl", "parquet"] | None = None
    """The kind of file to write, where its name does not say."""

    separator: Separator = None
    """The character between the fields of a new or replaced CSV file, or `tab`. The default is a comma."""

    def check_file_target(self, path: str | None, mode: str) -> None:
        """Raise ValueError for a target that cannot be written safely."""
        if path is None:
            for option in FileTargetOptions.model_fields:
                if getattr(self, option) is not None:
                    raise ValueError(f"`{option}` applies only to files. Remove it, or write to a `path`.")
            return
        if mode == "merge":
            raise ValueError("Rows cannot be merged into a file. Use `mode: append` or `mode: replace`.")
        if "*" in path or "?" in path or path.endswith("/"):
            raise ValueError("A target is one file. Give its whole name, with no wildcard.")
        written = self.format or find_format(path)
        # A placeholder may yet supply the name's ending.
        if written not in ("csv", "tsv", "jsonl", "parquet") and not path.endswith("}"):
            raise ValueError("End the file's name with .csv, .tsv, .jsonl or .parquet, or set `format`.")
        if written == "parquet" and is_gzipped(path):
            raise ValueError("Parquet is compressed already, and other programs cannot read it as .gz.")
        if self.separator and written in ("jsonl", "parquet"):
            raise ValueError("`separator` applies only to CSV files. Remove it.")
