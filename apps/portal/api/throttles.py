"""Limits on calls to the API, counted by the minute across all web processes."""

import hashlib
import math
import threading
import time
from collections import Counter
from typing import Any

from django.conf import settings
from django.db import transaction
from django.db.models import F
from rest_framework.exceptions import Throttled
from rest_framework.request import Request
from rest_framework.throttling import BaseThrottle

from apps.portal.models import CallCount

REPORTS_PER_LIMIT = 100


class Meter:
    """Counts one process's calls and saves them in batches, so that not every read causes a write.

    Each process may therefore exceed the limit by 1%.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._minute = 0
        self._unreported: Counter[str] = Counter()
        self._spent: set[str] = set()

    def count(self, caller: str, limit: int) -> int:
        """Count a call. Return the seconds to wait if it is over the limit, and otherwise 0."""
        minute, second = divmod(int(time.time()), 60)
        with self._lock:
            if minute != self._minute:
                self._minute, self._unreported, self._spent = minute, Counter(), set()
            spent = self._spent
            if caller in spent:
                return 60 - second
            self._unreported[caller] += 1
            if self._unreported[caller] < math.ceil(limit / REPORTS_PER_LIMIT):
                return 0
            calls = self._unreported.pop(caller)
        if _report(caller, minute, calls) <= limit:
            return 0
        spent.add(caller)
        return 60 - second


@transaction.atomic
def _report(caller: str, minute: int, calls: int) -> int:
    row, is_new = CallCount.objects.get_or_create(minute=minute, caller=caller)
    if is_new:
        CallCount.objects.filter(minute__lt=minute - 1).delete()
    CallCount.objects.filter(pk=row.pk).update(calls=F("calls") + calls)
    return row.calls + calls


meter = Meter()


class TokenThrottle(BaseThrottle):
    def allow_request(self, request: Request, view: Any) -> bool:
        limit = settings.TOWPATH_API_CALLS_PER_MINUTE
        # Only the token itself counts, since the header around it can be written in many ways.
        token = request.headers.get("Authorization", "").partition(" ")[2].strip()
        if wait := meter.count(hashlib.sha256(token.encode()).hexdigest(), limit):
            raise Throttled(wait, f"A token may make {limit:,} calls a minute.")
        return True
