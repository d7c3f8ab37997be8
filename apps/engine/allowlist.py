"""What a remote agent's operator lets it touch. The guard applies this on top of what the portal allows.

It belongs to the process and not to a connection, so nothing that the portal sends can lift it.
"""

import ipaddress
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

Address = ipaddress.IPv4Address | ipaddress.IPv6Address
Network = ipaddress.IPv4Network | ipaddress.IPv6Network

ANY_HOST = "*"
# These hold the machine's credentials, or what it runs. So do the hidden files in a home folder.
SYSTEM_FOLDERS = ("/bin", "/boot", "/dev", "/etc", "/lib", "/run", "/sbin", "/sys", "/usr", "/var/spool/cron")


@dataclass(frozen=True)
class AddressRule:
    host: str | Network  # a name, the folder of a unix socket, or ANY_HOST
    port: int | None = None  # None is any

    def matches(self, host: str, port: int | None, address: Address | None) -> bool:
        if self.port not in (None, port):
            return False
        if not isinstance(self.host, str):
            return address is not None and address in self.host
        if host.startswith(("/", "@")):
            return self.host == host
        return self.host in (ANY_HOST, host.lower().removesuffix("."))


def parse_address_rule(text: str) -> AddressRule:
    """Parse `db.internal:5432`, `10.1.0.0/16`, `[fd00::/8]:22`, `*:443` or a socket's folder."""
    if (text := text.strip()).startswith("/"):
        return AddressRule(text)
    split = re.fullmatch(r"\[(.+)\](?::([0-9]{1,5}))?", text) or re.fullmatch(r"([^:]+):([0-9]{1,5})", text)
    host, port = (split[1], int(split[2]) if split[2] else None) if split else (text, None)
    if port is None or 0 < port < 65536:
        with suppress(ValueError):
            return AddressRule(ipaddress.ip_network(host, strict=False), port)
        # A name does not end in digits alone, so that is a mistyped address.
        if host == ANY_HOST or re.fullmatch(r"([\w-]+\.)*(?![0-9]+\.?$)[\w-]+\.?", host, re.ASCII):
            return AddressRule(host.lower().removesuffix("."), port)
    raise ValueError("it must look like db.internal:5432, 10.1.2.3, 10.1.0.0/16:5432, [fd00::1]:22 or *:443")


@dataclass(frozen=True)
class Allowlist:
    """With no address and no folder it limits neither. With any, it refuses all that is not listed."""

    addresses: tuple[AddressRule, ...] = ()
    folders: tuple[Path, ...] = ()
    private_paths: tuple[Path, ...] = ()  # the agent's own, which no listed folder opens

    @property
    def is_open(self) -> bool:
        return not (self.addresses or self.folders)

    def allows_server(self, host: str, port: int | None, addresses: Sequence[Address]) -> bool:
        """Return whether the name is listed, or else every one of its addresses is."""
        each: Sequence[Address | None] = addresses or [None]
        return self.is_open or all(
            any(rule.matches(host, port, address) for rule in self.addresses) for address in each
        )

    def allows_path(self, path: Path) -> bool:
        """Judge a real path. One of the system's needs a listed folder that is the system's too."""
        listed = [folder for folder in map(_follow, self.folders) if path.is_relative_to(folder)]
        return any(map(_is_system, listed)) if _is_system(path) else self.is_open or bool(listed)


def _follow(path: Path | str) -> Path:
    return Path(os.path.realpath(path))


def _is_system(path: Path) -> bool:
    if any(path.is_relative_to(_follow(folder)) for folder in SYSTEM_FOLDERS):
        return True
    hidden = [part for part in (path, *path.parents) if part.name.startswith(".")]
    home = _follow(os.path.expanduser("~"))  # noqa: PTH111 (Path.home() raises for a user without one)
    return any(part.parent == home or part.parent.parent == _follow("/home") for part in hidden)


# Only a remote agent sets this, once, as it starts.
current: Allowlist | None = None
