"""What an object has besides its bytes, and keeps when it is moved, copied or replaced.

Each set is in the form of PutObject's arguments.
"""

from base64 import b64encode
from collections.abc import Mapping
from typing import Any

Attributes = dict[str, Any]

HEADERS = ("ContentType", "ContentEncoding", "ContentDisposition", "ContentLanguage", "CacheControl")
OTHERS = ("Expires", "WebsiteRedirectLocation", "Metadata", "StorageClass")
ENCRYPTION = ("ServerSideEncryption", "SSEKMSKeyId", "BucketKeyEnabled")
# Another server may have no tags, and other storage classes.
SERVERS_OWN = ("Tagging", "StorageClass", "WebsiteRedirectLocation")
ARCHIVE_CLASSES = ("GLACIER", "DEEP_ARCHIVE")
# Where rclone, s3cmd and others note a file's checksum and date, which they later check it against.
DIGESTS = ("md5chksum", "mtime", "s3cmd-attrs", "md5", "sha256")
# A draft in an archive class could not be read, and would be charged for months. It carries its class here.
DRAFT_CLASS = "towpath-storage-class"


def read_attributes(head: Mapping[str, Any]) -> Attributes:
    found = {name: head[name] for name in (*HEADERS, *OTHERS) if head.get(name)} | read_encryption(head)
    # Headers arrive as Latin-1, and are sent as UTF-8.
    found |= {
        name: head[name].encode("latin-1").decode(errors="replace") for name in HEADERS if name in found
    }
    if metadata := found.get("Metadata"):
        found["Metadata"] = {name: _to_ascii(value) for name, value in metadata.items()}
    if planned := found.get("Metadata", {}).get(DRAFT_CLASS):
        found |= {"StorageClass": planned, "Metadata": leave_out(found["Metadata"], DRAFT_CLASS)}
    return found


def _to_ascii(value: str) -> str:
    """botocore sends no other metadata. This is how Amazon spells it, by RFC 2047."""
    return value if value.isascii() else f"=?UTF-8?B?{b64encode(value.encode('latin-1')).decode()}?="


def read_encryption(head: Mapping[str, Any]) -> Attributes:
    """Nothing without a KMS key, so that the bucket's default applies."""
    has_key = head.get("ServerSideEncryption", "").startswith("aws:kms")
    return {name: head[name] for name in ENCRYPTION if has_key and head.get(name)}


def for_new_bytes(attributes: Attributes) -> Attributes:
    """Without what held only for the old bytes. A file that has aged into an archive must become readable."""
    archived = ("StorageClass",) if attributes.get("StorageClass") in ARCHIVE_CLASSES else ()
    metadata = leave_out(attributes.get("Metadata", {}), *DIGESTS)
    return leave_out(attributes, "ContentEncoding", *archived) | {"Metadata": metadata}


def for_draft(attributes: Attributes) -> Attributes:
    if not (planned := attributes.get("StorageClass")):
        return attributes
    metadata = attributes.get("Metadata", {}) | {DRAFT_CLASS: planned}
    return leave_out(attributes, "StorageClass") | {"Metadata": metadata}


def leave_out(attributes: Attributes, *names: str) -> Attributes:
    return {name: value for name, value in attributes.items() if name not in names}
