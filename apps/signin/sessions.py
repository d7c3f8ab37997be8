"""Django's sessions and users, read by prepared queries, since every poll reads one of each."""

from datetime import datetime
from typing import Any

from django.contrib.auth import BACKEND_SESSION_KEY
from django.contrib.auth.backends import ModelBackend
from django.contrib.auth.models import User
from django.contrib.sessions.backends import db
from django.contrib.sessions.models import Session
from django.db.models import QuerySet
from django.utils import timezone

from apps.core.db.prepared import fetch, prepared


class UserBackend(ModelBackend):
    def get_user(self, user_id: int) -> User | None:
        try:
            user = fetch(User, user_id)
        except User.DoesNotExist:
            return None
        return user if self.user_can_authenticate(user) else None


class SessionStore(db.SessionStore):  # Its name is in the signature of every stored session.
    def load(self) -> dict[str, Any]:
        data: dict[str, Any] = super().load()
        if BACKEND_SESSION_KEY in data:  # Sessions that were stored with Django's own backend stay valid.
            data[BACKEND_SESSION_KEY] = f"{__name__}.{UserBackend.__name__}"
        return data

    def _get_session_from_db(self) -> Session | None:
        for session in _read_session(self.session_key, timezone.now()):
            return session
        self._session_key = None  # so that a key which the client made up is never used
        return None


@prepared
def _read_session(key: str | None, now: datetime) -> QuerySet[Session]:
    return Session.objects.filter(session_key=key, expire_date__gt=now)
