"""Columns that are held in folder names, as Hive and Spark write them: sales/region=north/part.parquet."""

import re
from urllib.parse import unquote

_FOLDER = re.compile(r"([^=\s][^=]*)=([^=]+)")
_NULL = "__HIVE_DEFAULT_PARTITION__"


def read_partition(path: str) -> dict[str, str | None]:
    """Return the partition values that the folders in a file's path name, by column."""
    pairs = filter(None, map(_FOLDER.fullmatch, path.split("/")[:-1]))
    return {unquote(pair[1]): None if pair[2] == _NULL else unquote(pair[2]) for pair in pairs}
