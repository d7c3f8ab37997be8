"""Where the secrets and workflows that a provisioning file names come from."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Protocol

from apps.core.errors import Invalid
from apps.workflows.files import list_definition_files, read_text_file


class Inputs(Protocol):
    def read_variable(self, name: str) -> str: ...

    def read_file(self, path: str) -> str: ...

    def read_workflows(self, path: str) -> Mapping[Path, str] | None:
        """Return the definitions in a file or folder, or None if workflows are to be left alone."""


@dataclass
class LocalInputs:
    """This process's environment and this machine's files. Only the command line may use them."""

    file: Path  # the provisioning file, from whose folder relative paths start
    _texts: dict[Path, str] = field(default_factory=dict, repr=False)

    def read_variable(self, name: str) -> str:
        if name not in os.environ:
            raise Invalid(f"The environment variable {name} is not set.")
        if not os.environ[name].strip():
            raise Invalid(f"The environment variable {name} is empty.")
        return os.environ[name]

    def read_file(self, path: str) -> str:
        if not (text := self._read(self._locate(path))).strip():
            raise Invalid(f"The file {path} is empty.")
        return text

    def read_workflows(self, path: str) -> dict[Path, str]:
        return {file: self._read(file) for file in list_definition_files(self._locate(path), self.file)}

    def _locate(self, path: str) -> Path:
        try:
            return self.file.parent / Path(path).expanduser()
        except RuntimeError:
            raise Invalid(f"The home folder in {path} is not known.") from None

    def _read(self, file: Path) -> str:
        if file not in self._texts:
            self._texts[file] = read_text_file(file)
        return self._texts[file]


@dataclass(frozen=True)
class RequestInputs:
    """What came with a request. The server's own environment and files are never read."""

    secrets: Mapping[str, str] = field(default_factory=dict, repr=False)  # by variable's name or file's path
    workflows: Mapping[str, str] | None = None  # by path

    def read_variable(self, name: str) -> str:
        if not self.secrets.get(name, "").strip():
            raise Invalid(f"The secret {name} is missing or empty. Send it with the file.")
        return self.secrets[name]

    read_file = read_variable

    def read_workflows(self, path: str) -> dict[Path, str] | None:
        if self.workflows is None:
            return None
        sent = sorted(self.workflows.items())
        if found := {Path(name): text for name, text in sent if PurePosixPath(name).is_relative_to(path)}:
            return found
        raise Invalid(f"The request's `workflows` hold nothing at {path}.")
