"""Accepts X-Forwarded headers only from the site's trusted proxies."""

from ipaddress import IPv4Address, IPv6Address, ip_address

from django.conf import settings
from django.http import HttpRequest
from django.utils.deprecation import MiddlewareMixin

IS_FORWARDED = "towpath.is_forwarded"
PROXY_HEADERS = ("HTTP_X_FORWARDED_FOR", "HTTP_X_FORWARDED_PROTO", "HTTP_X_REAL_IP", "HTTP_FORWARDED")


def _parse_address(text: str) -> IPv4Address | IPv6Address | None:
    try:
        address = ip_address(text.strip())
    except ValueError:
        return None
    return getattr(address, "ipv4_mapped", None) or address


def _is_proxy(text: str) -> bool:
    address = _parse_address(text)
    return address is not None and any(address in one for one in settings.TOWPATH_TRUSTED_PROXIES)


def is_from_this_machine(request: HttpRequest) -> bool:
    """Return whether the caller is on loopback. A proxy there, trusted or not, speaks for someone else."""
    address = _parse_address(request.META.get("REMOTE_ADDR", ""))
    return address is not None and address.is_loopback and not request.META[IS_FORWARDED]


class TrustedProxies(MiddlewareMixin):
    def process_request(self, request: HttpRequest) -> None:
        meta = request.META
        meta[IS_FORWARDED] = any(header in meta for header in PROXY_HEADERS)
        hops = meta.pop("HTTP_X_FORWARDED_FOR", "").split(",")
        if not _is_proxy(meta.get("REMOTE_ADDR", "")):
            meta.pop("HTTP_X_FORWARDED_PROTO", None)
        # Each proxy appends its caller. Entries to the left of the last untrusted address may be forged.
        while hops and _is_proxy(meta.get("REMOTE_ADDR", "")) and (caller := _parse_address(hops.pop())):
            meta["REMOTE_ADDR"] = str(caller)
