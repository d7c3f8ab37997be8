"""The S3 file store. S3 has no rename and no lock, so conditional writes replace both."""

import errno
import time
from base64 import b64encode
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import cached_property
from hashlib import md5
from tempfile import TemporaryFile
from typing import Any, BinaryIO
from urllib.parse import quote, urlencode
from uuid import uuid4

from botocore.exceptions import BotoCoreError, ClientError, ParamValidationError
from urllib3.exceptions import HTTPError

from apps.engine.connectors.files.remote import Entry, RemoteStore
from apps.engine.connectors.s3.attributes import (
    ENCRYPTION,
    SERVER_SPECIFIC,
    Attributes,
    for_draft,
    for_new_content,
    leave_out,
    read_attributes,
    read_encryption,
)
from apps.engine.connectors.s3.connect import make_client
from apps.engine.connectors.store import OWN_FOLDER, FileInfo, FileStore
from apps.engine.endpoints import Endpoint
from apps.engine.errors import StepError
from apps.engine.formats.read.source import refuse_changed
from apps.engine.monitor import Monitor

PART_BYTES = 16 * 1024 * 1024
MAX_PARTS = 10_000
ATTEMPTS = 4
IF_ABSENT = {"IfNoneMatch": "*"}
# The statuses with which servers that lack tagging respond to a request for tags.
UNSUPPORTED = (400, 404, 405, 501)


class ConditionFailed(OSError):
    pass


class S3(RemoteStore):
    files_appear_whole = True

    def __init__(self, endpoint: Endpoint, monitor: Monitor) -> None:
        super().__init__(endpoint, monitor)
        if not endpoint.port and endpoint.options.get("secure") == "false":
            self.port = 80
        self._bucket, _, folder = endpoint.database.strip("/").partition("/")
        self._prefix = f"{folder}/" if folder else ""
        self._honours_conditions = False
        self._is_amazon = endpoint.host.lower().endswith(".amazonaws.com")
        self._literal: set[str] = set()

    @cached_property
    def _client(self) -> Any:
        return make_client(self, self._closing)

    def _call(self, operation: str, name: str | None = None, **arguments: Any) -> Any:
        if name is not None:
            arguments["Key"] = self._prefix + self.resolve(name)
        if "Body" in arguments:
            # A bucket with Object Lock requires a checksum, and every server supports MD5.
            arguments["ContentMD5"] = b64encode(
                md5(arguments["Body"], usedforsecurity=False).digest()
            ).decode()
        who = f"Connection {self.endpoint.name}"
        try:
            response = getattr(self._client, operation)(Bucket=self._bucket, **arguments)
            return response["Body"].read() if operation == "get_object" else response
        except ClientError as error:
            raise self._translate(error, operation, arguments) from None
        except (ParamValidationError, ValueError):
            message = (
                f"{who} names no valid host and bucket. It should look like {self.endpoint.kind.example}."
            )
            raise StepError("bad_url", message) from None
        except (BotoCoreError, HTTPError) as error:
            raise self.refuse_lost(error) from None

    def _translate(self, error: Any, operation: str, arguments: dict[str, Any]) -> Exception:
        code, who = error.response.get("Error", {}).get("Code", ""), f"Connection {self.endpoint.name}"
        status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
        if code == "NoSuchBucket":
            return StepError("missing_folder", f"{who} leads to no bucket {self._bucket}. Check its name.")
        if code in ("InvalidAccessKeyId", "SignatureDoesNotMatch"):
            return StepError("login_failed", f"{who} was refused ({code}). Check its keys and its region.")
        if status in (301, 307) or code == "AuthorizationHeaderMalformed":
            return StepError("wrong_region", f"{who} must name the host and the `region` of its bucket.")
        if operation == "get_object_tagging" and status in UNSUPPORTED:
            return OSError(errno.ENOTSUP, "The server has no tags")
        if status == 404:
            return FileNotFoundError(errno.ENOENT, "There is no such object")
        if status in (409, 412):
            return ConditionFailed(errno.EEXIST, "Another program changed it")
        if status == 501 and {"IfMatch", "IfNoneMatch"} & set(arguments):
            return self._refuse_unconditional()
        if status == 403:
            needs = {"Tagging": "s3:PutObjectTagging", "SSEKMSKeyId": "the use of the object's KMS key"}
            also = "".join(
                f", and that it allows {need}" for name, need in needs.items() if name in arguments
            )
            cause = "Access is denied. Check its keys and the bucket's policy"
            if code == "InvalidObjectState":
                cause = "The object is archived. Restore it first"
            return PermissionError(errno.EACCES, cause + also)
        message = f"{who} was answered with status {status} ({code[:60]}). Check the server."
        return StepError(
            "server_error", message, transient=status == 429 or (status >= 500 and status != 501)
        )

    def describe(self) -> str:
        with self.calling("its bucket"):
            self._call("list_objects_v2", Prefix=self._prefix, MaxKeys=1)
        return f"The S3 bucket {self._bucket}"

    def resolve(self, name: str) -> str:
        """Normalize a name. In S3, a//b and a/b are different keys, so a//b is kept if that object exists."""
        if name in self._literal:
            return name
        *folders, last = name.split("/")
        if "" in folders and last and not {".", ".."} & {*folders, last} and "\0" not in name:
            with self.calling(name), suppress(FileNotFoundError):
                if name in self._listed or self._call("head_object", Key=self._prefix + name):
                    self._literal.add(name)
                    return name
        return self.normalize_name(name)

    def glob(self, pattern: str) -> Iterator[str]:
        yield from super().glob(pattern)
        if "//" in pattern and not pattern.endswith("/"):
            yield from self.find_matches(pattern, pattern.split("/"))

    def address(self, name: str) -> str:
        # An Amazon bucket is reachable under many hosts, and its name is globally unique.
        server = "" if self._is_amazon else f"{self.endpoint.host.lower()}:{self.port}/"
        return f"s3://{server}{self._bucket}/{self._prefix}{self.resolve(name)}".removesuffix("/.")

    def _head(self, name: str) -> Any:
        with suppress(FileNotFoundError):
            return self._call("head_object", name)
        return None

    def stat(self, name: str) -> FileInfo | None:
        head = self._head(name) if self.resolve(name) != "." else None
        return _to_info(head, head["ContentLength"]) if head else None

    def walk(
        self, folder: str, start: str, enter: Callable[[str], bool], depth: int | None
    ) -> Iterator[Entry]:
        request = {"Prefix": self._prefix + (f"{folder}/" if folder else "") + start}
        if depth == 1:
            request["Delimiter"] = "/"
        while True:
            with nullcontext() if folder.startswith(OWN_FOLDER) else self.stoppable():
                page = self._call("list_objects_v2", **request)
            for found in page.get("Contents", ()):
                name = found["Key"].removeprefix(self._prefix)
                # A key that ends with a slash is a folder placeholder.
                yield name, None if not name or name.endswith("/") else _to_info(found, found["Size"])
            if not page.get("IsTruncated"):
                return
            request["ContinuationToken"] = page["NextContinuationToken"]

    def open(self, name: str) -> BinaryIO:
        head = self._call("head_object", name)

        def fetch(offset: int, length: int) -> bytes:
            try:
                return self._fetch(name, head, Range=f"bytes={offset}-{offset + length - 1}")
            except FileNotFoundError:
                raise refuse_changed(name) from None

        return self.open_chunks(name, head["ContentLength"], fetch)

    def _fetch(self, name: str, head: Any, **span: str) -> bytes:
        try:
            content: bytes = self._call("get_object", name, IfMatch=head["ETag"], **span)
        except ConditionFailed:
            raise refuse_changed(name) from None
        return content

    def _read_attributes(self, name: str, head: Any) -> Attributes:
        attributes = read_attributes(head)
        if head.get("TagCount") == 0:
            return attributes
        try:
            tags = self._call("get_object_tagging", name).get("TagSet", ())
        except PermissionError:
            # S3 reports the tag count only to callers who may read tags.
            if head.get("TagCount"):
                raise PermissionError(errno.EACCES, "Keeping its tags needs s3:GetObjectTagging") from None
            if not name.startswith(OWN_FOLDER):
                self.monitor.log(f"Any tags of {name} are not kept, since that needs s3:GetObjectTagging.")
            tags = ()
        except OSError as error:
            if error.errno != errno.ENOTSUP:
                raise
            tags = ()
        pairs = [(tag["Key"], tag["Value"]) for tag in tags]
        return attributes | ({"Tagging": urlencode(pairs, quote_via=quote)} if pairs else {})

    def create(self, name: str) -> AbstractContextManager[BinaryIO]:
        return self._create(name, {})

    def create_copy(self, name: str, source: FileStore, original: str) -> AbstractContextManager[BinaryIO]:
        if not isinstance(source, S3):
            return self.create(name)
        with source.calling(original):
            attributes = source._read_attributes(original, source._call("head_object", original))
        if (source.endpoint.host.lower(), source.port) != (self.endpoint.host.lower(), self.port):
            foreign = () if source._is_amazon and self._is_amazon else SERVER_SPECIFIC
            attributes = leave_out(attributes, *ENCRYPTION, *foreign)
        elif source._bucket != self._bucket and source.endpoint.username != self.endpoint.username:
            # The owner of another account's bucket could not read what is under our key.
            attributes = leave_out(attributes, *ENCRYPTION)
        return self._create(name, for_draft(attributes))

    def create_replacement(self, name: str, replaced: str) -> AbstractContextManager[BinaryIO]:
        attributes = self._read_attributes(replaced, head) if (head := self._head(replaced)) else {}
        return self._create(name, for_draft(for_new_content(attributes)))

    @contextmanager
    def _create(self, name: str, attributes: Attributes) -> Iterator[BinaryIO]:
        with TemporaryFile() as scratch:
            yield scratch
            size = scratch.seek(0, 2)
            scratch.seek(0)

            def send(offset: int, length: int, **part: Any) -> Any:
                with self.stoppable():
                    return self._call("upload_part", name, Body=scratch.read(length), **part)

            if size > PART_BYTES:
                self._put_parts(name, size, send, attributes, {})
            else:
                with self.stoppable():
                    self._call("put_object", name, Body=scratch.read(), **attributes)

    def _put_parts(
        self,
        name: str,
        size: int,
        send: Callable[..., Any],
        attributes: Attributes,
        condition: dict[str, str],
    ) -> None:
        upload = {"UploadId": self._call("create_multipart_upload", name, **attributes)["UploadId"]}
        step, parts = max(PART_BYTES, size // MAX_PARTS + 1), []
        try:
            for number, offset in enumerate(range(0, size, step), 1):
                sent = send(offset, min(step, size - offset), PartNumber=number, **upload)
                parts.append({"PartNumber": number, "ETag": sent["ETag"]})
            self._call(
                "complete_multipart_upload", name, MultipartUpload={"Parts": parts}, **upload, **condition
            )
        except BaseException:
            with suppress(OSError, StepError):
                self._call("abort_multipart_upload", name, **upload)
            raise

    def put_if_absent(self, name: str, content: bytes) -> bool:
        self._check_conditions()
        # If a response is lost, the retry finds the first request's object. This token shows that it is ours.
        ours = {"writer": uuid4().hex}
        for attempt in range(ATTEMPTS):
            with suppress(ConditionFailed):
                self._call("put_object", name, Body=content, Metadata=ours, **IF_ABSENT)
                return True
            if head := self._head(name):
                return ours["writer"] in head.get("Metadata", {}).values()
            time.sleep(0.1 * attempt)
        raise OSError(errno.EBUSY, "Other programs keep changing it")

    def _check_conditions(self) -> None:
        for _ in range(0 if self._honours_conditions else 2):
            try:
                self._call("put_object", f"{OWN_FOLDER}/probe", Body=b"", **IF_ABSENT)
            except ConditionFailed:
                self._honours_conditions = True
                break
        if not self._honours_conditions:
            raise self._refuse_unconditional()

    def _refuse_unconditional(self) -> StepError:
        return StepError(
            "unsafe_target",
            f"The server of connection {self.endpoint.name} lacks conditional writes, so rows could be "
            "lost or doubled there. Upgrade it, or use it only as a source.",
        )

    def move(self, name: str, destination: str) -> None:
        for _ in range(ATTEMPTS):
            # Read first, so that a process that pauses here cannot overwrite what is published meanwhile.
            old = self._head(destination)
            if self._move(name, destination, old):
                return
        raise OSError(errno.EBUSY, "Other programs keep changing it")

    def move_if_absent(self, name: str, destination: str) -> bool:
        return self._move(name, destination, None)

    def _move(self, name: str, destination: str, old: Any) -> bool:
        """Move an object, or return False if the destination's HEAD is no longer `old` (None if absent)."""
        self._check_conditions()
        head = self._call("head_object", name)
        condition = {"IfMatch": old["ETag"]} if old else IF_ABSENT
        # A replaced object must keep its KMS key.
        attributes = self._read_attributes(name, head)
        attributes |= read_encryption(head) or read_encryption(old or {})
        origin, size = (
            {"Bucket": self._bucket, "Key": self._prefix + self.resolve(name)},
            head["ContentLength"],
        )

        def send(offset: int, length: int, **part: Any) -> Any:
            part |= {"CopySourceRange": f"bytes={offset}-{offset + length - 1}", "CopySource": origin}
            copied = self._call("upload_part_copy", destination, **part)
            # Not every server accepts a condition on a part's source, so check after the last part.
            if offset + length == size and not _is_same(self._call("head_object", name), head):
                raise refuse_changed(name)
            return copied["CopyPartResult"]

        try:
            if size > PART_BYTES:
                self._put_parts(destination, size, send, attributes, condition)
            else:
                # Fewer servers honour a condition on a copy than on a put.
                content = self._fetch(name, head)
                self._call("put_object", destination, Body=content, **attributes, **condition)
        except ConditionFailed:
            return False
        # An object that was uploaded under the old name meanwhile is a new file, and stays.
        if (now := self._head(name)) and now["ETag"] == head["ETag"]:
            self.remove(name)
        return True

    def remove(self, name: str) -> None:
        with suppress(FileNotFoundError):
            self._call("delete_object", name)


def _is_same(head: Any, other: Any) -> bool:
    return all(head.get(name) == other.get(name) for name in ("ETag", "LastModified", "VersionId"))


def _to_info(found: Any, size: int) -> FileInfo:
    # A listing may include fractions of a second, but a header cannot.
    return FileInfo(size, found["LastModified"].replace(microsecond=0), found["ETag"].strip('"'))
