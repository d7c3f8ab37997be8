"""Django's sessions in the database, read by a prepared query, since every poll reads one."""

from datetime import datetime

from django.contrib.sessions.backends import db
from django.contrib.sessions.models import Session
from django.db.models import QuerySet
from django.utils import timezone

from apps.core.db.prepared import prepared


class SessionStore(db.SessionStore):  # Its name is in the signature of every stored session.
    def _get_session_from_db(self) -> Session | None:
        for session in _read_session(self.session_key, timezone.now()):
            return session
        self._session_key = None  # so that a key which the client made up is never used
        return None


@prepared
def _read_session(key: str | None, now: datetime) -> QuerySet[Session]:
    return Session.objects.filter(session_key=key, expire_date__gt=now)
