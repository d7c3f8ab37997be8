"""Explains a file that could not be read because it is not what its name or `format` says."""

import re
from contextlib import suppress

from apps.engine.errors import StepError
from apps.engine.formats.read.source import SourceFile, open_bytes

_CONVERT = "Save it as CSV, JSON, Parquet or .xlsx."
_USE_GZIP = "Decompress it, or compress it with gzip."
# Each entry has a file's first bytes, the format that reads it, its description and the advice.
_SIGNATURES = (
    (rb"\x1f\x8b", "", "compressed with gzip", "Decompress it, or end its name with one .gz."),
    (rb"PAR1", "parquet", "a Parquet file", "Set `format: parquet`."),
    (rb"PARE", "", "an encrypted Parquet file", "Supply it without encryption."),
    (rb"PK\x03\x04", "xlsx", "a zip archive", "Unzip it, or set `format: xlsx` if it is a workbook."),
    (rb"\xd0\xcf\x11\xe0", "", "an .xls workbook or one with a password", "Save it as .xlsx with none."),
    (rb"BZh\d1AY|\xfd7zXZ|\x28\xb5\x2f\xfd|7z\xbc\xaf|Rar!\x1a", "", "compressed in another way", _USE_GZIP),
    (rb"(?s:.{257})ustar", "", "a tar archive", "Extract its files."),
    (rb"ARROW1\0|Obj\x01|ORC[\0-\x1f]|%PDF-|SQLite format 3", "", "in an unsupported format", _CONVERT),
    (rb"(?i:(?:\xef\xbb\xbf)?\s*<(?:\?xml|!doctype|html|table))", "", "XML or a web page", _CONVERT),
)


def find_mismatch(file: SourceFile, expected: str) -> StepError | None:
    head = b""
    with suppress(StepError), open_bytes(file) as stream:
        head = stream.read(512)
    for signature, format, what, advice in _SIGNATURES:
        if re.match(signature, head) and format != expected:
            return StepError("unknown_format", f"{file.path} is {what}, and cannot be read so. {advice}")
    return None
