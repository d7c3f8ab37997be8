"""What all parts of provisioning share: who acts, and the record of what differs."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

from django.contrib.auth.models import User

from apps.core.errors import Refused
from apps.engine.definition.document import Location
from apps.ops.provision.reader import ProvisioningFile
from apps.permissions.actors import Actor
from apps.workflows.keep_or_reset import Unanswered


class Mode(Enum):
    COMPARE = auto()  # only reads, and stops at the first difference
    REHEARSE = auto()  # calls the services, in a transaction that is rolled back
    SAVE = auto()


class Differs(Exception):
    """Ends a comparison."""


@dataclass(frozen=True)
class Change:
    tenant: str  # empty for the whole site
    kind: str
    name: str
    action: str  # created, updated or removed, and for a workflow archived or restored
    details: tuple[str, ...] = ()
    difference: str = ""  # of a workflow's text

    def describe(self, *, is_saved: bool) -> str:
        subject = f"{self.kind} {self.name}"
        scope = f"{self.tenant}: " if self.tenant and self.kind != "tenant" else ""
        details = f" ({'; '.join(self.details)})" if self.details else ""
        return f"{scope}{subject}: {'' if is_saved else 'would be '}{self.action}{details}"


@dataclass(frozen=True)
class Request:
    file: ProvisioningFile
    by: Actor
    prune: bool
    watermarks: str
    password_hashes: dict[str, str] = field(default_factory=dict, repr=False)  # by username


@dataclass
class Outcome:
    """One pass over one tenant, one user, or the rest of the site."""

    request: Request
    mode: Mode
    slug: str = ""
    changes: list[Change] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    left: list[str] = field(default_factory=list)  # what the file does not name
    problems: list[tuple[int, str]] = field(default_factory=list)
    without_sign_in: list[str] = field(default_factory=list)
    to_welcome: list[User] = field(default_factory=list)

    @property
    def location(self) -> Location:
        return ("tenants", self.slug) if self.slug else ()

    @contextmanager
    def attempt(self, *keys: str | int, at: Location | None = None) -> Iterator[None]:
        """Record a refusal as a problem on the line of these keys, and go on after the block."""
        try:
            yield
        except Unanswered as question:
            for change in question.changes:
                self.report(at or (*self.location, *keys), f"{change} Add --watermarks {question.choices}.")
        except Refused as refusal:
            self.report(at or (*self.location, *keys), str(refusal))

    def report(self, location: Location, message: str) -> None:
        if self.request.by:
            message = message.replace("Add --watermarks", "Set `watermarks` to")
        self.request.file.skipped.add(location)
        self.problems.append((self.request.file.document.find_line(location), message))

    @contextmanager
    def change(
        self, kind: str, name: str, action: str, details: Iterable[str] = (), *, on_site: bool = False
    ) -> Iterator[None]:
        """Every write happens in this block, which a comparison never enters."""
        if self.mode is Mode.COMPARE:
            raise Differs
        yield
        self.changes.append(Change("" if on_site else self.slug, kind, name, action, tuple(details)))

    def may_remove(self, kind: str, name: str, *, section: object, reason: str = "") -> bool:
        """Return whether to remove something that the file does not name, or else note that it stays.

        `section` is the file's value for the key that would name it. A key that is left out prunes nothing.
        """
        if self.request.prune and section is None:
            reason = "the file has no list of these"
        if self.request.prune and not reason:
            return True
        self.left.append(f"{kind} {name}{f' ({reason})' if reason and self.request.prune else ''}")
        return False


def compare(stored: dict[str, Any], wanted: dict[str, Any]) -> list[str]:
    """Describe each wanted value that differs from the stored one. With nothing stored, describe all."""
    return [
        f"{key}: {f'{show(stored[key])} -> ' if key in stored else ''}{show(value)}"
        for key, value in wanted.items()
        if value is not None and stored.get(key) != value
    ]


def show(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key}: {show(one)}" for key, one in value.items()) + "}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(show, value))}]"
    text = str(value).lower() if isinstance(value, bool) else str(value)
    # A tenant's members choose some of these texts, and a terminal would obey their control characters.
    return text if text and text.isprintable() else repr(text)
