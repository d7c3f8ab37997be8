"""Turns a key's bytes in the log into the text that reading the table would give.

A decoder raises ValueError or LookupError for a value of which it cannot be certain.
"""

import codecs
import re
from collections.abc import Callable
from datetime import UTC, date, datetime
from functools import partial
from ipaddress import IPv4Address
from struct import unpack
from uuid import UUID

from apps.engine.cdc.mysql.rows import DIGIT_BYTES, Type
from apps.engine.connectors.mysql.types import parse_type

Decoder = Callable[[bytes], str]
INTEGERS = {
    "tinyint": Type.TINY,
    "smallint": Type.SHORT,
    "mediumint": Type.INT24,
    "int": Type.LONG,
    "bigint": Type.LONGLONG,
}
ENCODINGS = {
    **dict.fromkeys(("utf8", "utf8mb3", "utf8mb4"), "utf-8"),
    **dict.fromkeys(("ucs2", "utf16"), "utf-16-be"),
    "utf16le": "utf-16-le",
    "utf32": "utf-32-be",
}
# MySQL's latin1 is Windows-1252, with the five gaps filled.
LATIN1 = "".join(bytes([byte]).decode("cp1252", "ignore") or chr(byte) for byte in range(256))
_MEMBER = re.compile(r"'((?:[^']|'')*)'")


def choose_decoder(native_type: str, charset: str) -> tuple[Type, Decoder] | None:
    """Return the type that a column must have in the log, and its decoder, if it has one."""
    base, size, scale = parse_type(native_type)
    if base in INTEGERS:
        signed = "unsigned" not in native_type
        return INTEGERS[base], lambda raw: str(int.from_bytes(raw, "little", signed=signed))
    match base:
        case "decimal" if size:
            return Type.DECIMAL, partial(_decode_decimal, size - (scale or 0), scale or 0)
        case "char":
            decode = _choose_text(charset)
            return Type.STRING, lambda raw: decode(raw).rstrip(" ")
        case "varchar":
            return Type.VARCHAR, _choose_text(charset)
        case "tinytext" | "text" | "mediumtext" | "longtext":
            return Type.BLOB, _choose_text(charset)
        case "binary":
            # The log drops the zeros at the end of a value of fixed length.
            return Type.STRING, lambda raw: "\\x" + raw.ljust(size or 0, b"\0").hex()
        case "varbinary" | "tinyblob" | "blob" | "mediumblob" | "longblob":
            return Type.VARCHAR if base == "varbinary" else Type.BLOB, lambda raw: "\\x" + raw.hex()
        case "bit":
            return Type.BIT, lambda raw: "ft"[raw[0]] if size == 1 else str(int.from_bytes(raw))
        case "year" if size != 2:
            return Type.YEAR, lambda raw: str(raw[0] and raw[0] + 1900)
        case "enum" | "set" if charset != "binary":
            members = _list_members(native_type)
            if base == "enum":
                return Type.ENUM, lambda raw: members[int.from_bytes(raw, "little") - 1]
            return Type.SET, partial(_decode_set, members)
    return _FIXED.get(base)


def _choose_text(charset: str) -> Decoder:
    if charset == "latin1":
        return lambda raw: codecs.charmap_decode(raw, "strict", LATIN1)[0]
    if charset in ENCODINGS:
        return lambda raw: raw.decode(ENCODINGS[charset])
    return _decode_plain


def _decode_plain(raw: bytes) -> str:
    """Decode what all other character sets agree on. Python's tables for them differ from the server's."""
    if re.search(rb"[^ -?A-Z_a-z]", raw):
        raise ValueError
    return raw.decode()


def _list_members(native_type: str) -> dict[int, str]:
    # The catalog shows an emoji as a question mark, and escapes some characters.
    listed = enumerate(_MEMBER.findall(native_type))
    return {
        place: text.replace("''", "'") for place, text in listed if text and not re.search(r"[?\\]", text)
    }


def _decode_set(members: dict[int, str], raw: bytes) -> str:
    bits = int.from_bytes(raw, "little")
    return ",".join(members[place] for place in range(bits.bit_length()) if bits >> place & 1)


def _decode_decimal(whole: int, scale: int, raw: bytes) -> str:
    is_negative = raw[0] < 0x80
    raw = bytes([raw[0] ^ 0x80]) + raw[1:]
    if is_negative:
        raw = bytes(byte ^ 0xFF for byte in raw)
    digits, at = "", 0
    for count in (whole % 9, *[9] * (whole // 9 + scale // 9), scale % 9):
        if count:
            digits += str(int.from_bytes(raw[at : at + DIGIT_BYTES[count]])).zfill(count)
            at += DIGIT_BYTES[count]
    if at != len(raw):
        raise ValueError
    return "-" * is_negative + (digits[:whole].lstrip("0") or "0") + f".{digits[whole:]}" * bool(scale)


def _render_fraction(value: int, size: int) -> str:
    return f".{value:0{2 * size}}".rstrip("0") if value else ""


def _decode_date(raw: bytes) -> str:
    bits = int.from_bytes(raw, "little")
    return str(date(bits >> 9, bits >> 5 & 15, bits & 31))


def _decode_datetime(raw: bytes) -> str:
    bits = int.from_bytes(raw[:5]) - (1 << 39)
    moment = datetime(*divmod(bits >> 22, 13), bits >> 17 & 31, bits >> 12 & 31, bits >> 6 & 63, bits & 63)
    return f"{moment}{_render_fraction(int.from_bytes(raw[5:]), len(raw) - 5)}"


def _decode_timestamp(raw: bytes) -> str:
    if not any(raw):  # 0000-00-00
        raise ValueError
    moment = datetime.fromtimestamp(int.from_bytes(raw[:4]), UTC)
    return f"{moment:%Y-%m-%d %H:%M:%S}{_render_fraction(int.from_bytes(raw[4:]), len(raw) - 4)}+00"


def _decode_time(raw: bytes) -> str:
    signed, size = int.from_bytes(raw) - (1 << (8 * len(raw) - 1)), len(raw) - 3
    bits, fraction = divmod(abs(signed), 256**size)
    clock = f"{bits >> 12:02}:{bits >> 6 & 63:02}:{bits & 63:02}"
    return "-" * (signed < 0) + clock + _render_fraction(fraction, size)


def _decode_inet6(raw: bytes) -> str:
    raw = raw.ljust(16, b"\0")
    groups = unpack("!8H", raw)
    if not any(groups[:5]) and (groups[5] == 0xFFFF or (not groups[5] and groups[6])):
        return f"::{'ffff:' * bool(groups[5])}{IPv4Address(raw[12:])}"
    # Unlike Python, MariaDB shortens a single group of zeros too.
    gaps = re.finditer("0+", "".join("1" if group else "0" for group in groups))
    texts = [f"{group:x}" for group in groups]
    if gap := max(gaps, key=lambda found: len(found[0]), default=None):
        return f"{':'.join(texts[: gap.start()])}::{':'.join(texts[gap.end() :])}"
    return ":".join(texts)


_FIXED: dict[str, tuple[Type, Decoder]] = {
    "date": (Type.DATE, _decode_date),
    "datetime": (Type.DATETIME, _decode_datetime),
    "timestamp": (Type.TIMESTAMP, _decode_timestamp),
    "time": (Type.TIME, _decode_time),
    "uuid": (Type.STRING, lambda raw: str(UUID(bytes=raw.ljust(16, b"\0")))),
    "inet4": (Type.STRING, lambda raw: str(IPv4Address(raw.ljust(4, b"\0")))),
    "inet6": (Type.STRING, _decode_inet6),
}
