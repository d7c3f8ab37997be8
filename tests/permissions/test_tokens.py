from datetime import timedelta

import pytest
from django.core.exceptions import PermissionDenied
from django.utils import timezone

from apps.permissions.members import remove_member, set_member
from apps.permissions.models import Token
from apps.permissions.tokens import authenticate, create_token, revoke_token
from tests.support.api import make_client


def test_only_a_digest_is_stored(operator):
    _, text = create_token(member=operator)

    assert text not in str(list(Token.objects.values()))
    assert authenticate(text) == operator
    assert authenticate(text[:-1]) is None


def test_a_token_has_its_owners_current_rights(prices, operator, tenant_admin):
    client = make_client(operator)

    set_member(member=tenant_admin, user=operator.user, role="viewer")
    assert client.post("/api/v1/workflows/prices/run/").status_code == 403

    remove_member(member=tenant_admin, user=operator.user)
    set_member(member=tenant_admin, user=operator.user, role="operator")
    assert client.get("/api/v1/workflows/").status_code == 401


def test_a_read_only_token_cannot_run(prices, tenant_admin):
    client = make_client(tenant_admin, read_only=True)

    assert client.get("/api/v1/workflows/prices/").status_code == 200
    assert client.post("/api/v1/workflows/prices/run/").json()["detail"] == "This token is read-only."


def test_expired_and_revoked_tokens_are_refused(operator):
    expired, first = create_token(member=operator)
    revoked, second = create_token(member=operator)

    Token.objects.filter(pk=expired.pk).update(expires_at=timezone.now() - timedelta(seconds=1))
    revoke_token(member=operator, token=revoked)

    assert authenticate(first) is authenticate(second) is None


def test_nobody_but_the_site_makes_tokens_for_others(tenant_admin, viewer):
    with pytest.raises(PermissionDenied):
        create_token(member=tenant_admin, user=viewer.user)
