"""moto's S3 server on loopback."""

import signal
import sys
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import Any
from uuid import uuid4

import pytest

from apps.engine.endpoints import Access, parse_url
from tests.support.programs import free_port, is_listening
from tests.support.servers import ServerProcess

# Serving S3 alone spares it from loading every other service.
SERVE = """
import sys
from moto.server import create_backend_app
create_backend_app("s3").run("127.0.0.1", int(sys.argv[1]), debug=False, load_dotenv=False)
"""


@dataclass
class Key:
    """An object or a folder of them, as another program sees it, with the methods of a Path."""

    client: Any
    bucket: str
    key: str

    def __truediv__(self, name):
        return replace(self, key=f"{self.key}/{name}")

    def write_bytes(self, content):
        self.client.put_object(Bucket=self.bucket, Key=self.key, Body=content)

    def write_text(self, text):
        self.write_bytes(text.encode())

    def read_bytes(self):
        return self.client.get_object(Bucket=self.bucket, Key=self.key)["Body"].read()

    def read_text(self):
        return self.read_bytes().decode()

    def glob(self, pattern):
        found = self.client.list_objects_v2(Bucket=self.bucket).get("Contents", ())
        keys = (one["Key"] for one in found if fnmatchcase(one["Key"], f"{self.key}/{pattern}"))
        return [replace(self, key=key) for key in keys]


class S3Server:
    def __init__(self):
        import boto3

        self.port = free_port()
        keys = {"aws_access_key_id": "key", "aws_secret_access_key": "secret"}
        self.client = boto3.client("s3", "us-east-1", endpoint_url=f"http://127.0.0.1:{self.port}", **keys)

    def make_folder(self, name):
        """An empty folder, and an endpoint that leads to it."""
        self.client.create_bucket(Bucket=(bucket := uuid4().hex))
        url = f"s3://key:secret@127.0.0.1:{self.port}/{bucket}/in/box?secure=false"
        return Key(self.client, bucket, "in/box"), replace(parse_url(name, url), access=Access(trusted=True))


@pytest.fixture(scope="session")
def s3_server():
    server = S3Server()
    command = [sys.executable, "-c", SERVE, str(server.port)]
    with ServerProcess(command, lambda: is_listening(server.port), signal.SIGKILL):
        yield server
