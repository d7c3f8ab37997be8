"""The site's file storage in an S3 bucket."""

from collections.abc import Iterator
from contextlib import contextmanager
from errno import EIO
from typing import Any

from boto3.exceptions import Boto3Error
from boto3.s3.transfer import TransferConfig
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError
from storages.backends.s3 import S3Storage

SPOOL_BYTES = 8 * 2**20  # A download moves to the disk past this. By default it never would.


@contextmanager
def _raise_os_errors() -> Iterator[None]:
    """Turn boto's errors into OSError, which callers expect of every storage."""
    try:
        yield
    except (Boto3Error, BotoCoreError, ClientError) as error:
        cause = error.response["Error"]["Code"] if isinstance(error, ClientError) else type(error).__name__
        raise OSError(
            EIO, f"the site's bucket did not serve the request ({cause})", "TOWPATH_FILES_URL"
        ) from error


class BucketStorage(S3Storage):  # type: ignore[misc]
    def __init__(self, **options: Any) -> None:
        super().__init__(
            max_memory_size=SPOOL_BYTES,
            client_config=Config(connect_timeout=5, read_timeout=30, retries={"total_max_attempts": 3}),
            transfer_config=TransferConfig(use_threads=False),
            **options,
        )

    @_raise_os_errors()
    def _open(self, name: str, mode: str = "rb") -> Any:
        # Downloaded now, and not at the first read, so that any failure comes from here.
        return super()._open(name, mode).open()

    def _get_write_parameters(self, name: str, content: Any = None) -> dict[str, str]:
        # The stock ones mark a .gz file as encoded, and some servers then unpack it on the way out.
        return {"ContentType": self.default_content_type}

    _save = _raise_os_errors()(S3Storage._save)
    delete = _raise_os_errors()(S3Storage.delete)
    exists = _raise_os_errors()(S3Storage.exists)
    listdir = _raise_os_errors()(S3Storage.listdir)
    size = _raise_os_errors()(S3Storage.size)
