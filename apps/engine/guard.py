"""Decides which addresses may be connected to and which files opened. All outbound access goes through it."""

import ipaddress
import os
import re
import socket
import sysconfig
from collections.abc import Callable, Collection, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache, cached_property
from pathlib import Path
from stat import S_ISREG
from urllib.parse import parse_qsl, unquote, urlsplit

from apps.engine import allowlist
from apps.engine.catalogue import get_kind
from apps.engine.endpoints import HOST_PATTERN, SSH, Endpoint
from apps.engine.errors import StepError

Address = ipaddress.IPv4Address | ipaddress.IPv6Address

# By the schemes that the portal's own database and broker can have.
PORTAL_PORTS = dict.fromkeys(("postgresql", "postgres", "pgsql", "psql"), 5432)
PORTAL_PORTS |= {"redis": 6379, "rediss": 6379, "amqp": 5672}
THIS_MACHINE = "this machine"
NAT64 = ipaddress.ip_network("64:ff9b::/96")
# Clouds hand out their machines' credentials here, as they do on link-local addresses.
METADATA = frozenset(map(ipaddress.ip_address, ("fd00:ec2::254", "100.100.100.200", "168.63.129.16")))
METADATA_NAMES = re.compile(r"(metadata|instance-data)(\.goog|\..*internal|\.tencentyun\.com)?")
METADATA_PORT = 80
# Tunnels through bastions listen here, and no connection may name them.
TUNNELS = ipaddress.ip_network("127.222.0.0/16")
# PostgreSQL ignores the rest of a longer name.
DATABASE_NAME_BYTES = 63
# Each of Towpath's processes keeps its temporary files, which hold any tenant's rows, in a folder named so.
SCRATCH_PREFIX = "towpath-scratch-"
# /proc shows each process's environment, keys included. Code written to the others would be run.
SERVER_PATHS = (
    Path("/proc"),
    *(Path(__file__).parents[2] / package for package in ("apps", "config", "templates", "static")),
    *(Path(sysconfig.get_path(name)) for name in ("stdlib", "purelib", "platlib", "scripts")),
)

PARALLEL_LOOKUPS = 16

_looked_up: ContextVar[Mapping[str, list[Address] | Exception]] = ContextVar("looked_up")
# By the ids of their endpoints.
_path_guards: ContextVar[dict[int, "_PathGuard"]] = ContextVar("path_guards")


def resolve_server(endpoint: Endpoint) -> list[str]:
    """Return an endpoint's IP addresses if they are allowed, or an empty list for an allowed unix socket.

    Connect to these and never to the name, which could lead elsewhere when it is looked up again.
    """
    if endpoint.bastion:
        raise _refuse(endpoint, "has a bastion, and cannot be used here without it")
    if _is_socket(endpoint.host):
        if not endpoint.access.trusted:
            raise _refuse(endpoint, "is a socket on the server. Only a site admin can add such a connection")
        _check_not_portal(endpoint, [ipaddress.IPv4Address("127.0.0.1")])
        _check_listed(endpoint, [])
        return []
    try:
        addresses = _look_up(endpoint.host)
    except (OSError, UnicodeError) as error:
        owner = f" of connection {endpoint.name}" if endpoint.name else ""
        what = "bastion" if endpoint.scheme == SSH else "host"
        raise StepError(
            "unknown_host",
            f"The {what} {endpoint.host}{owner} was not found. Check its spelling.",
            transient=getattr(error, "errno", None) == socket.EAI_AGAIN,
        ) from None
    for address in addresses:
        _check_address(endpoint, _unwrap(address))
    _check_not_portal(endpoint, addresses)
    _check_listed(endpoint, addresses)
    return [str(address) for address in addresses]


def resolve_bastion(endpoint: Endpoint) -> list[str]:
    """Return the IP addresses of an endpoint's bastion, if it is allowed and so is the server behind it.

    That server may be private, and the bastion looks its name up, so what the name means here is only a hint.
    """
    assert endpoint.bastion
    if not re.fullmatch(HOST_PATTERN, endpoint.host):
        raise _refuse(endpoint, "has a bastion, so it needs a host's name or address, and not a socket")
    found = resolve_server(endpoint.bastion)
    bastion = [_unwrap(ipaddress.ip_address(address)) for address in found]
    host = endpoint.host.lower().removesuffix(".")
    literal = _parse_address(host)
    addresses = [literal] if literal else [*map(_unwrap, _look_up_if_known(host))]
    for address in addresses:
        _check_not_forbidden(endpoint, address)
    if not literal and (METADATA_NAMES.fullmatch(host) or endpoint.port == METADATA_PORT):
        raise _refuse(endpoint, "may lead its bastion to a metadata service. Give the server's IP address")

    is_loopback = host == "localhost" or bool(literal and (literal.is_loopback or literal.is_unspecified))
    # Anyone can reach a public bastion, so Towpath lends it nothing. Another may be on the portal's network.
    is_near = not all(address.is_global for address in bastion)

    def may_be(portal_host: str) -> bool:
        machines = _find_machines(portal_host)
        if not machines.isdisjoint(map(_name_machine, bastion)):
            return True
        if is_loopback:
            return is_near and THIS_MACHINE in machines
        is_named = host == portal_host or not machines.isdisjoint(map(_name_machine, addresses))
        return is_named or (is_near and not literal)

    if service := _find_portal_service(endpoint, may_be):
        advice = "If it is another server, give that server's IP address"
        raise _refuse(endpoint, f"may lead its bastion to Towpath's own {service}. {advice}")
    _check_listed(endpoint, [literal] if literal else [])
    return found


def _parse_address(host: str) -> Address | None:
    """Read an address in any form that a bastion would, such as 0x7f.1."""
    with suppress(OSError, ValueError):
        return _unwrap(ipaddress.ip_address(host if ":" in host else socket.inet_aton(host)))
    return None


def resolve_path(endpoint: Endpoint) -> Path:
    """Return the real path of an endpoint's file or folder, or raise if it may not be opened."""
    return _get_path_guard(endpoint).root


def resolve_inside(endpoint: Endpoint, relative: str) -> Path:
    """Return the real path of a file in an endpoint's folder, or raise if it may not be opened."""
    return _get_path_guard(endpoint).resolve(relative)


@contextmanager
def following_folders_once() -> Iterator[None]:
    """Find the real paths of folders, Towpath's own included, once for a short task such as a listing.

    Each file is still followed and checked every time.
    """
    token = _path_guards.set({})
    try:
        yield
    finally:
        _path_guards.reset(token)


def _get_path_guard(endpoint: Endpoint) -> "_PathGuard":
    guards = _path_guards.get({})
    return guards.get(id(endpoint)) or guards.setdefault(id(endpoint), _PathGuard(endpoint))


def refuse_outside(endpoint: Endpoint, name: str) -> StepError:
    return StepError(
        "path_refused",
        f"{name} leads outside the folder of connection {endpoint.name}. "
        "Give a path inside that folder, with no link that leaves it.",
    )


def _refuse(endpoint: Endpoint, cause: str) -> StepError:
    code = "path_refused" if endpoint.path else "address_refused"
    subject = f"Connection {endpoint.name}" if endpoint.name else f"The host {endpoint.host}"
    if endpoint.scheme == SSH:
        subject = f"The bastion of connection {endpoint.name}"
    return StepError(code, f"{subject} {cause}.")


class _PathGuard:
    """Judges an endpoint's paths. It holds them as text, since pathlib takes many times as long."""

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint, self._listed = endpoint, allowlist.current
        self._real_folders: dict[str, str] = {}
        private_paths = *endpoint.access.private_paths, *(self._listed.private_paths if self._listed else ())
        self._own = [self._follow(str(path)) for path in private_paths]
        self._journals = {f"{own}-{suffix}" for own in self._own for suffix in ("wal", "shm", "journal")}
        self._private = (*map(_end_with_slash, self._own), *_find_server_paths())
        home = endpoint.access.home
        self._homes = self._follow(str(home.parent)) if home else ""
        self._home = _end_with_slash(self._homes) + home.name if home else ""

    @cached_property
    def root(self) -> Path:
        path, access = self._follow(str(Path(self._endpoint.path))), self._endpoint.access
        folders = (self._follow(str(folder)) for folder in access.folders)
        if not access.trusted and not any(_is_within(path, folder) for folder in folders):
            cause = "is outside the folders that this tenant may use. Ask a site admin to add it"
            raise _refuse(self._endpoint, cause)
        self._check_not_private(path)
        return Path(path)

    def resolve(self, relative: str) -> Path:
        root = str(self.root)
        asked = relative if relative.startswith("/") else _end_with_slash(root) + relative
        if "\0" in relative or not _is_within(path := self._follow(asked), root):
            raise refuse_outside(self._endpoint, relative)
        self._check_not_private(path)
        return Path(path)

    def _follow(self, path: str) -> str:
        folder, slash, name = path.rpartition("/")
        if name in ("", ".", ".."):
            return self._follow_all(path)
        if (real := self._real_folders.get(folder := folder or slash)) is None:
            real = self._real_folders[folder] = _end_with_slash(self._follow_all(folder))
        return self._follow_all(real + name) if os.path.islink(real + name) else real + name  # noqa: PTH114

    def _follow_all(self, path: str) -> str:
        real = os.path.realpath(path)
        # After a loop of links, realpath() follows no others: loop/../out comes back as the link out.
        # A path that still holds the loop merely fails to open.
        if real != path and os.path.realpath(real) != real:
            raise _refuse(self._endpoint, "leads through a loop of links. Remove the link that forms it")
        return real

    def _is_scratch(self, path: str) -> bool:
        """Whether a path is in a scratch folder, other than one given to the step, such as a webhook's."""
        if SCRATCH_PREFIX not in path or not is_in_scratch(Path(path)):
            return False
        access = self._endpoint.access
        given = map(self._follow, map(str, [self._endpoint.path] if access.trusted else access.folders))
        return not any(is_in_scratch(Path(folder)) and _is_within(path, folder) for folder in given)

    def _check_not_private(self, path: str) -> None:
        endpoint, listed = self._endpoint, self._listed
        is_own = _end_with_slash(path).startswith(self._private) or path in self._journals
        if is_own or self._is_scratch(path) or _is_hard_link(path, self._own):
            raise _refuse(endpoint, "leads to Towpath's own files. Keep your data in another folder")
        # What is left in a scratch folder here was given to the step.
        if listed and not (listed.allows_path(Path(path)) or is_in_scratch(Path(path))):
            cause = "is outside the folders that this agent may use"
            raise _refuse(endpoint, f"{cause}. Whoever runs the agent can add it with --allow-folder")
        if self._home and _is_within(path, self._homes) and not _is_within(path, self._home):
            raise _refuse(endpoint, "leads to what the site keeps for other tenants. Use another folder")


def _end_with_slash(path: str) -> str:
    return path.rstrip("/") + "/"


def _is_within(path: str, folder: str) -> bool:
    return _end_with_slash(path).startswith(_end_with_slash(folder))


def is_in_scratch(path: Path) -> bool:
    return any(part.startswith(SCRATCH_PREFIX) for part in path.parts)


@cache
def _find_server_paths() -> list[str]:
    return [_end_with_slash(os.path.realpath(path)) for path in SERVER_PATHS]


def _is_hard_link(path: str, private_paths: list[str]) -> bool:
    """Return whether a path is a hard link to a private file, or to one at the top of a private folder."""
    try:
        found = os.stat(path)  # noqa: PTH116
    except OSError:
        return False
    if found.st_nlink < 2 or not S_ISREG(found.st_mode):
        return False
    for private in map(Path, private_paths):
        for file in private.iterdir() if private.is_dir() else [private]:
            with suppress(OSError):  # A journal comes and goes.
                if os.path.samestat(found, file.stat()):
                    return True
    return False


def _is_socket(host: str) -> bool:
    return host.startswith(("/", "@"))


@contextmanager
def look_up_ahead(hosts: Collection[str]) -> Iterator[None]:
    """Look hosts up in parallel. The block reuses the answers, so its transactions wait for none."""

    def ask(host: str) -> list[Address] | Exception:
        try:
            return _look_up(host)
        except (OSError, UnicodeError) as error:
            return error

    names = [host for host in hosts if host and not _is_socket(host)]
    with ThreadPoolExecutor(PARALLEL_LOOKUPS) as pool:
        token = _looked_up.set(dict(zip(names, pool.map(ask, names), strict=True)))
    try:
        yield
    finally:
        _looked_up.reset(token)


def _look_up(host: str) -> list[Address]:
    if isinstance(known := _looked_up.get({}).get(host), Exception):
        raise known
    if known:
        return known
    found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    return list(dict.fromkeys(ipaddress.ip_address(entry[4][0]) for entry in found))


def _unwrap(address: Address) -> Address:
    """Return the IPv4 address that an IPv6 address embeds, or else the address itself."""
    if isinstance(address, ipaddress.IPv4Address):
        return address
    if address in NAT64:
        return ipaddress.IPv4Address(address.packed[-4:])
    return address.ipv4_mapped or address.sixtofour or address


def _check_not_forbidden(endpoint: Endpoint, address: Address) -> None:
    if address.is_link_local or address.is_multicast or address in METADATA:
        raise _refuse(
            endpoint, "leads to a link-local, multicast or metadata address, which is never allowed"
        )
    if address in TUNNELS:
        raise _refuse(endpoint, f"leads to {TUNNELS}, which Towpath keeps for its tunnels")


def _check_address(endpoint: Endpoint, address: Address) -> None:
    _check_not_forbidden(endpoint, address)
    public = address.is_global and not address.is_reserved and not getattr(address, "is_site_local", False)
    networks = (ipaddress.ip_network(network, strict=False) for network in endpoint.access.networks)
    if not (public or endpoint.access.trusted or any(address in network for network in networks)):
        raise _refuse(endpoint, "leads to a private address. Ask a site admin to allow its network")


def _check_listed(endpoint: Endpoint, addresses: list[Address]) -> None:
    if not (listed := allowlist.current):
        return
    kind = get_kind(endpoint.scheme)
    port = endpoint.port or (kind.port if kind else None)
    if not listed.allows_server(endpoint.host, port, [*map(_unwrap, addresses)]):
        cause = f"leads to port {port} of an address that this agent may not use"
        raise _refuse(endpoint, f"{cause}. Whoever runs the agent can add it with --allow-address")


def _look_up_if_known(host: str) -> list[Address]:
    try:
        return _look_up(host)
    except (OSError, UnicodeError):
        return []


def _name_machine(address: Address) -> str:
    """Return one name for all of this machine's addresses, since a server may listen on every one."""
    address = _unwrap(address)
    if address.is_loopback or address.is_unspecified or address in _look_up_if_known(socket.gethostname()):
        return THIS_MACHINE
    # The machine's name often leads only to a loopback address. Binding sends nothing.
    with suppress(OSError), socket.socket(socket.AF_INET if address.version == 4 else socket.AF_INET6) as own:
        own.bind((str(address), 0))
        return THIS_MACHINE
    return str(address)


def _find_machines(host: str) -> set[str]:
    if not host or _is_socket(host):
        return {THIS_MACHINE}
    return {_name_machine(address) for address in _look_up_if_known(host)}


def _check_not_portal(endpoint: Endpoint, addresses: list[Address]) -> None:
    def is_at(host: str) -> bool:
        return host == endpoint.host or not _find_machines(host).isdisjoint(map(_name_machine, addresses))

    if service := _find_portal_service(endpoint, is_at):
        advice = "Check the host and port" if service == "broker" else "Keep your data in another database"
        raise _refuse(endpoint, f"leads to Towpath's own {service}. {advice}")


def _find_portal_service(endpoint: Endpoint, is_at: Callable[[str], bool]) -> str | None:
    """Return "broker" or "database" if the endpoint is the portal's. `is_at` judges that service's host."""
    kind = get_kind(endpoint.scheme)
    port = endpoint.port or (kind.port if kind else None)
    for url in endpoint.access.portal_urls:
        parts = urlsplit(url)
        query = dict(parse_qsl(parts.query))
        if port != int(query.get("port") or parts.port or PORTAL_PORTS.get(parts.scheme, 0)):
            continue
        if not is_at(query.get("host") or unquote(parts.hostname or "")):
            continue
        if PORTAL_PORTS.get(parts.scheme) != PORTAL_PORTS["postgresql"]:
            return "broker"
        own = unquote(parts.path.removeprefix("/") or parts.username or "")
        asked = endpoint.database or endpoint.username if endpoint.scheme == "postgresql" else ""
        if not asked or own.encode()[:DATABASE_NAME_BYTES] == asked.encode()[:DATABASE_NAME_BYTES]:
            return "database"
    return None
