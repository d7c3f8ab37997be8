"""Accepts X-Forwarded headers only from the site's trusted proxies."""

from ipaddress import IPv4Address, IPv6Address, ip_address

from django.conf import settings
from django.http import HttpRequest
from django.utils.deprecation import MiddlewareMixin


def _parse_address(text: str) -> IPv4Address | IPv6Address | None:
    try:
        address = ip_address(text.strip())
    except ValueError:
        return None
    return getattr(address, "ipv4_mapped", None) or address


def _is_proxy(text: str) -> bool:
    address = _parse_address(text)
    return address is not None and any(address in one for one in settings.TOWPATH_TRUSTED_PROXIES)


class TrustedProxies(MiddlewareMixin):
    def process_request(self, request: HttpRequest) -> None:
        meta = request.META
        hops = meta.pop("HTTP_X_FORWARDED_FOR", "").split(",")
        if not _is_proxy(meta.get("REMOTE_ADDR", "")):
            meta.pop("HTTP_X_FORWARDED_PROTO", None)
        # Each proxy appends its caller. Entries to the left of the last untrusted address may be forged.
        while hops and _is_proxy(meta.get("REMOTE_ADDR", "")) and (caller := _parse_address(hops.pop())):
            meta["REMOTE_ADDR"] = str(caller)
