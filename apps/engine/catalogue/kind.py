"""What is known of a kind of connection without loading its driver."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from importlib.util import find_spec
from typing import Literal

from apps.engine.errors import StepError

MODES = ("append", "merge", "replace")


@dataclass(frozen=True)
class Part:
    """A part of a connection that is given beside its URL, such as a certificate or a key.

    A secret one is found in `Endpoint.secrets`, and is never shown. A public one is in `Endpoint.options`.
    """

    name: str
    title: str
    secret: bool = False
    is_password: bool = False  # typed unseen on one line, and kept to the last space
    is_line: bool = False  # one line, without the white space around it
    help: str = ""
    pattern: str = ""  # what the text must hold somewhere
    needs: str = ""  # a form shows it only once this other part is filled in


@dataclass(frozen=True, kw_only=True)
class Kind:
    schemes: tuple[str, ...]  # the first is stored, and the others are read as it
    title: str
    example: str  # a URL. Without one, no URL can name this kind.
    connector: str  # as module:Class, so that a driver is loaded only when a connection needs it
    category: Literal["database", "files", "other"] = "database"
    # What follows the scheme: a host and a database, a host and a folder (which may be left out), a host and
    # a base path, or the path of a file or a folder on this machine, or the name of a tap.
    address: Literal["server", "remote_folder", "web", "file", "folder", "tap"] = "server"
    port: int | None = None
    # Each option that a URL may carry, with its allowed values as a pattern. A driver's other options can
    # name files and credentials of the server.
    options: Mapping[str, str] = field(default_factory=dict)
    parts: tuple[Part, ...] = ()
    labels: Mapping[str, str] = field(default_factory=dict)  # its own words for a form's usual fields
    modules: tuple[str, ...] = ()  # top-level modules that must be installed
    extra: str = ""  # Towpath's pip extra that brings them
    packages: str = ""  # or else what to ask pip for
    site_admins_only: bool = False

    sources: tuple[str, ...] = ()  # the keys under `from` that it reads: table, query, path, http, stream
    target: Literal["table", "path"] | None = None  # the key under `to` that it writes
    modes: tuple[str, ...] = ()
    incremental: tuple[str, ...] = ()  # as a source: column, files, runs, deletions, state
    sql: bool = False  # it runs `sql` steps
    alter: bool = False
    alter_commits: bool = False  # a change of columns cannot be part of a transaction
    rehearsal: bool = False  # a test run can roll back its writes
    # Why it cannot do something, by the name of a mode or of one of the fields above.
    reasons: Mapping[str, str] = field(default_factory=dict)

    @property
    def scheme(self) -> str:
        return self.schemes[0]

    @property
    def is_on_disk(self) -> bool:
        return self.address in ("file", "folder")

    def check_installed(self) -> None:
        if all(find_spec(module) for module in self.modules):
            return
        wanted = f'".[{self.extra}]"' if self.extra else self.packages or " ".join(self.modules)
        place = " in Towpath's folder" if self.extra else ""
        raise StepError(
            "missing_driver",
            f"The driver for {self.title} is not installed. A site admin can run `pip install {wanted}`"
            f"{place} on each server and worker, and restart them.",
        )
