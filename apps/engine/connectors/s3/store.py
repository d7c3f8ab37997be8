"""S3 has no rename and no lock. Conditional writes stand in for both."""

import errno
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import cached_property
from tempfile import TemporaryFile
from typing import Any, BinaryIO
from uuid import uuid4

from botocore.exceptions import BotoCoreError, ClientError, ParamValidationError, SSLError
from urllib3.exceptions import HTTPError

from apps.engine.connectors.remote import Entry, RemoteStore
from apps.engine.connectors.s3.dialling import make_client
from apps.engine.connectors.store import OWN_FOLDER, FileInfo, refuse_changed
from apps.engine.endpoints import Endpoint
from apps.engine.errors import StepError
from apps.engine.monitor import Monitor

PART_BYTES = 16 * 1024 * 1024
MAX_PARTS = 10_000
ATTEMPTS = 4
IF_ABSENT = {"IfNoneMatch": "*"}
# What an object keeps when it moves.
HEADERS = ("ContentType", "ContentEncoding", "ContentDisposition", "CacheControl", "Metadata")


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
        self._keeps_conditions = False

    @cached_property
    def _client(self) -> Any:
        return make_client(self, self._closing)

    def _call(self, operation: str, name: str | None = None, **arguments: Any) -> Any:
        if name is not None:
            arguments["Key"] = self._prefix + self.tidy(name)
        who = f"Connection {self.endpoint.name}"
        try:
            answer = getattr(self._client, operation)(Bucket=self._bucket, **arguments)
            return answer["Body"].read() if operation == "get_object" else answer
        except ClientError as error:
            raise self._translate(error) from None
        except (ParamValidationError, ValueError):
            message = (
                f"{who} names no valid host and bucket. It should look like {self.endpoint.kind.example}."
            )
            raise StepError("bad_url", message) from None
        except SSLError:
            raise StepError(
                "tls_failed",
                f"{who} could not verify the server. Give it the CA certificate, or add ?secure=false "
                "to its URL if the server has no TLS.",
            ) from None
        except (BotoCoreError, HTTPError) as error:
            raise self.refuse_lost(error) from None

    def _translate(self, error: Any) -> Exception:
        code, who = error.response.get("Error", {}).get("Code", ""), f"Connection {self.endpoint.name}"
        status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
        if code == "NoSuchBucket":
            return StepError("missing_folder", f"{who} leads to no bucket {self._bucket}. Check its name.")
        if code in ("InvalidAccessKeyId", "SignatureDoesNotMatch"):
            return StepError("login_failed", f"{who} was refused ({code}). Check its keys and its region.")
        if status in (301, 307) or code == "AuthorizationHeaderMalformed":
            return StepError("wrong_region", f"{who} must name the host and the `region` of its bucket.")
        if status == 404:
            return FileNotFoundError(errno.ENOENT, "There is no such object")
        if status in (409, 412):
            return ConditionFailed(errno.EEXIST, "Another program changed it")
        if status == 501:
            return self._refuse_unconditional()
        if status == 403:
            return PermissionError(errno.EACCES, "Access is denied. Check its keys and the bucket's policy")
        message = f"{who} was answered with status {status} ({code[:60]}). Check the server."
        return StepError("server_error", message, transient=status >= 500 or status == 429)

    def describe(self) -> str:
        with self.calling("its bucket"):
            self._call("list_objects_v2", Prefix=self._prefix, MaxKeys=1)
        return f"The S3 bucket {self._bucket}"

    def resolve(self, name: str) -> str:
        return self.tidy(name)

    def address(self, name: str) -> str:
        # Amazon's buckets answer under many hosts, and no two have one name.
        host = self.endpoint.host.lower()
        server = "" if host.endswith(".amazonaws.com") else f"{host}:{self.port}/"
        return f"s3://{server}{self._bucket}/{self._prefix}{self.tidy(name)}".removesuffix("/.")

    def _head(self, name: str) -> Any:
        with suppress(FileNotFoundError):
            return self._call("head_object", name)
        return None

    def stat(self, name: str) -> FileInfo | None:
        head = self._head(name) if self.tidy(name) != "." else None
        return _to_info(head, head["ContentLength"]) if head else None

    def walk(
        self, folder: str, start: str, enter: Callable[[str], bool], depth: int | None
    ) -> Iterator[Entry]:
        asked = {"Prefix": self._prefix + (f"{folder}/" if folder else "") + start}
        if depth == 1:
            asked["Delimiter"] = "/"
        while True:
            with nullcontext() if folder.startswith(OWN_FOLDER) else self.stoppable():
                page = self._call("list_objects_v2", **asked)
            for found in page.get("Contents", ()):
                name = found["Key"].removeprefix(self._prefix)
                # A key that ends with a slash only stands for a folder.
                yield name, None if not name or name.endswith("/") else _to_info(found, found["Size"])
            if not page.get("IsTruncated"):
                return
            asked["ContinuationToken"] = page["NextContinuationToken"]

    def open(self, name: str) -> BinaryIO:
        head = self._call("head_object", name)

        def fetch(offset: int, length: int) -> bytes:
            span = f"bytes={offset}-{offset + length - 1}"
            try:
                piece: bytes = self._call("get_object", name, Range=span, IfMatch=head["ETag"])
            except (ConditionFailed, FileNotFoundError):
                raise refuse_changed(name) from None
            return piece

        return self.open_pieces(name, head["ContentLength"], fetch)

    @contextmanager
    def create(self, name: str) -> Iterator[BinaryIO]:
        with TemporaryFile() as scratch:
            yield scratch
            size = scratch.seek(0, 2)
            scratch.seek(0)

            def send(offset: int, length: int, **part: Any) -> Any:
                with self.stoppable():
                    return self._call("upload_part", name, Body=scratch.read(length), **part)

            if size > PART_BYTES:
                self._put_parts(name, size, send, {}, {})
            else:
                with self.stoppable():
                    self._call("put_object", name, Body=scratch.read())

    def _put_parts(
        self,
        name: str,
        size: int,
        send: Callable[..., Any],
        headers: dict[str, Any],
        condition: dict[str, str],
    ) -> None:
        upload = {"UploadId": self._call("create_multipart_upload", name, **headers)["UploadId"]}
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
        # If an answer is lost, the repeated request finds the first one's object. This tells whose it is.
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
        for _ in range(0 if self._keeps_conditions else 2):
            try:
                self._call("put_object", f"{OWN_FOLDER}/probe", Body=b"", **IF_ABSENT)
            except ConditionFailed:
                self._keeps_conditions = True
                break
        if not self._keeps_conditions:
            raise self._refuse_unconditional()

    def _refuse_unconditional(self) -> StepError:
        return StepError(
            "unsafe_target",
            f"The server of connection {self.endpoint.name} lacks conditional writes, so rows could be "
            "lost or doubled there. Upgrade it, or use it only as a source.",
        )

    def move(self, name: str, destination: str) -> None:
        for _ in range(ATTEMPTS):
            # Asked first, so that a mover who then freezes cannot replace what was published meanwhile.
            old = self._head(destination)
            if self._move(name, destination, {"IfMatch": old["ETag"]} if old else IF_ABSENT):
                return
        raise OSError(errno.EBUSY, "Other programs keep changing it")

    def move_if_absent(self, name: str, destination: str) -> bool:
        return self._move(name, destination, IF_ABSENT)

    def _move(self, name: str, destination: str, condition: dict[str, str]) -> bool:
        self._check_conditions()
        head = self._call("head_object", name)
        headers = {key: head[key] for key in HEADERS if key in head}
        origin = {"Bucket": self._bucket, "Key": self._prefix + self.tidy(name)}

        def send(offset: int, length: int, **part: Any) -> Any:
            part |= {"CopySourceRange": f"bytes={offset}-{offset + length - 1}", "CopySource": origin}
            copied = self._call("upload_part_copy", destination, CopySourceIfMatch=head["ETag"], **part)
            return copied["CopyPartResult"]

        try:
            if head["ContentLength"] > PART_BYTES:
                self._put_parts(destination, head["ContentLength"], send, headers, condition)
            else:
                # Fewer servers honour a condition on a copy than on a put.
                content = self._call("get_object", name, IfMatch=head["ETag"])
                self._call("put_object", destination, Body=content, **headers, **condition)
        except ConditionFailed:
            return False
        # What was sent to the old name meanwhile is another file, and stays.
        if (now := self._head(name)) and now["ETag"] == head["ETag"]:
            self.remove(name)
        return True

    def remove(self, name: str) -> None:
        with suppress(FileNotFoundError):
            self._call("delete_object", name)


def _to_info(found: Any, size: int) -> FileInfo:
    # A listing may give fractions of a second, which a header cannot.
    return FileInfo(size, found["LastModified"].replace(microsecond=0), found["ETag"].strip('"'))
