"""The headers, metadata and tags that an object keeps when it is moved, copied or replaced.

Attributes are held as PutObject arguments.
"""

from base64 import b64encode
from collections.abc import Mapping
from typing import Any

Attributes = dict[str, Any]

HEADERS = ("ContentType", "ContentEncoding", "ContentDisposition", "ContentLanguage", "CacheControl")
OTHERS = ("Expires", "WebsiteRedirectLocation", "Metadata", "StorageClass")
ENCRYPTION = ("ServerSideEncryption", "SSEKMSKeyId", "BucketKeyEnabled")
# Another server may have no tags, and other storage classes.
SERVER_SPECIFIC = ("Tagging", "StorageClass", "WebsiteRedirectLocation")
ARCHIVE_CLASSES = ("GLACIER", "DEEP_ARCHIVE")
# Metadata in which rclone, s3cmd and others store a file's checksum and date, to verify it later.
DIGESTS = ("md5chksum", "mtime", "s3cmd-attrs", "md5", "sha256")
# A draft in an archive class would be unreadable and billed for months, so this key holds its class.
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
    """Encode metadata by RFC 2047, as Amazon does, since botocore sends only ASCII."""
    return value if value.isascii() else f"=?UTF-8?B?{b64encode(value.encode('latin-1')).decode()}?="


def read_encryption(head: Mapping[str, Any]) -> Attributes:
    """Return an object's KMS settings. Without a KMS key there are none, so the bucket's default applies."""
    has_key = head.get("ServerSideEncryption", "").startswith("aws:kms")
    return {name: head[name] for name in ENCRYPTION if has_key and head.get(name)}


def for_new_content(attributes: Attributes) -> Attributes:
    """Drop the attributes that describe the old content, and an archive class, which would be unreadable."""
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
