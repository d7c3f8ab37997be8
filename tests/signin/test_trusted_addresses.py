"""Providers that send no `email_verified`, such as Entra ID, and a move to another provider."""

import pytest
from allauth.socialaccount.models import SocialAccount
from django.core.exceptions import ImproperlyConfigured
from django.test import Client

from config.site import read_providers
from tests.support.sign_in import give_email

ENTRA = {"sub": "1", "tid": "our directory", "email": "Vi@example.com"}


@pytest.fixture
def trust(settings, monkeypatch, provider, viewer):
    give_email(viewer, "vi@example.com")

    def set_trust(value):
        monkeypatch.setenv("TOWPATH_OIDC_TRUST_EMAIL", value)
        settings.SOCIALACCOUNT_PROVIDERS = read_providers()

    return set_trust


def sign_in(provider, **claims):
    return provider.sign_in(Client(), **ENTRA | claims).wsgi_request.user.username


@pytest.mark.parametrize("value", ["true", "example.org, Example.com"])
def test_following_the_refusals_advice_lets_the_owner_in(provider, trust, value):
    refusal = provider.sign_in(Client(), **ENTRA)
    assert refusal.status_code == 403
    assert "add example.com to TOWPATH_OIDC_TRUST_EMAIL" in refusal.text

    trust(value)
    assert sign_in(provider) == "viewer"


def test_entras_own_proof_needs_no_setting(provider, trust):
    assert sign_in(provider, xms_edov=True) == "viewer"


@pytest.mark.parametrize(
    ("value", "claims"),
    [
        ("false", {}),
        ("example.org, ample.com", {}),
        ("true", {"email_verified": False}),
        ("true", {"xms_edov": False}),
        ("true", {"idp": "https://sts.example.net/another/"}),
        ("true", {"acct": 1}),
        ("true", {"email": None, "preferred_username": "vi@example.com"}),
    ],
)
def test_trust_has_its_limits(provider, trust, value, claims):
    trust(value)
    assert sign_in(provider, **claims) == ""


@pytest.mark.parametrize(("path", "value"), [("/common/v2.0", "true"), ("/ours/v2.0", "maybe")])
def test_an_unsafe_or_unclear_setting_is_refused(provider, trust, monkeypatch, path, value):
    monkeypatch.setenv("TOWPATH_OIDC_ISSUER", provider.url + path)
    with pytest.raises(ImproperlyConfigured, match="TOWPATH_OIDC_TRUST_EMAIL"):
        trust(value)


def test_a_subject_counts_only_at_its_own_issuer(provider, trust, viewer, editor):
    for member, uid, issuer in (viewer, "1", "https://former.example.com"), (editor, "2", provider.url):
        data = {"id_token": {"iss": issuer}}
        SocialAccount.objects.create(user=member.user, provider="sso", uid=uid, extra_data=data)

    assert sign_in(provider, sub="1", email="stranger@example.com", email_verified=True) == ""
    assert sign_in(provider, sub="2", email=None) == "editor"
    assert sign_in(provider, sub="3", email_verified=True) == "viewer"
    assert sign_in(provider, sub="3", email=None) == "viewer"
