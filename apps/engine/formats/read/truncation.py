"""Whether a file's size and last bytes are those of an upload that has not finished."""

from typing import TYPE_CHECKING

from apps.engine.formats.read.source import SourceFile

if TYPE_CHECKING:
    from apps.engine.connectors.store import FileStore

# An upload stalls between two writes, and none writes less at a time.
SMALLEST_WRITE_BYTES = 4096
# Most programs send multiples of the first, and OpenSSH's sftp of the second.
BLOCK_BYTES = (32_768, 261_120)
LINE_ENDINGS = (".csv", ".tsv", ".txt", ".jsonl", ".ndjson")
# A zip file's directory ends with a record of this length, unless the file has a comment.
ZIP_END_BYTES = 22


def is_whole_blocks(file: SourceFile) -> bool:
    return bool(file.size) and any(file.size % block == 0 for block in BLOCK_BYTES)


def ends_mid_line(store: "FileStore", file: SourceFile) -> bool:
    """False for a file that is not made of lines."""
    has_lines = bool(file.size) and file.path.lower().endswith(LINE_ENDINGS)
    return has_lines and not _read_text_end(store, file).endswith((b"\n", b"\r"))


def looks_cut(store: "FileStore", file: SourceFile) -> bool:
    if file.size % SMALLEST_WRITE_BYTES == 0 or is_whole_blocks(file):
        return True
    if file.size < SMALLEST_WRITE_BYTES or file.packed:
        return False
    if file.extension == "parquet":
        return not _read_end(store, file).endswith(b"PAR1")
    if file.path.lower().endswith((".xlsx", ".zip")):
        return not _read_end(store, file).startswith(b"PK\x05\x06")
    ends = (b"]", b"}") if file.extension == "json" else ()
    return not _read_text_end(store, file).endswith((b"\n", b"\r", *ends))


def _read_text_end(store: "FileStore", file: SourceFile) -> bytes:
    # In UTF-16 a character may have a zero byte after it.
    return _read_end(store, file).removesuffix(b"\0")


def _read_end(store: "FileStore", file: SourceFile) -> bytes:
    with store.calling(file.path), store.open(file.path) as stream:
        stream.seek(max(file.size - ZIP_END_BYTES, 0))
        return stream.read(ZIP_END_BYTES)
