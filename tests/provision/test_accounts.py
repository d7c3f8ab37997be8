"""How the people whom a provisioning file names get to sign in."""

import re

from django.contrib.auth.models import User

from tests.provision.conftest import SECRET
from tests.support.cast import PASSWORD, find_by_password, join
from tests.support.mail import serve_mail

MEMBER = "tenants: {acme: {members: {ada: admin}}}\n"
WITH_EMAIL = MEMBER + "users: {ada: {email: ada@example.com}}"
WITH_PASSWORD = MEMBER + "users: {ada: {initial_password_env: SHOP_PASSWORD}}"


def test_a_new_user_is_mailed_once_and_chooses_a_password(provision, mails, client):
    provision(WITH_EMAIL, "--check", expect=1)
    assert mails == []
    provision(WITH_EMAIL)
    provision(WITH_EMAIL)

    (welcome,) = mails
    assert welcome.to == ["ada@example.com"]
    client.post(re.search(r"http\S+", welcome.body)[0], {"email": "ada@example.com"})
    form = client.get(re.search(r"http\S+", mails[1].body)[0]).url
    client.post(form, {"new_password1": PASSWORD, "new_password2": PASSWORD})

    assert find_by_password("ada", PASSWORD)


def test_a_password_that_was_taken_away_does_not_come_back(provision, mails, client):
    provision(WITH_EMAIL)
    ada = User.objects.get()
    ada.set_unusable_password()
    ada.save()

    client.post("/password/reset/", {"email": "ada@example.com"})

    assert len(mails) == 1
    assert provision(WITH_PASSWORD).startswith("No difference.")


def test_a_refused_mail_is_reported(provision, settings):
    with serve_mail(settings, {"ada@example.com": "550 No such mailbox"}):
        assert "ada got no mail about the account." in provision(WITH_EMAIL)


def test_a_user_who_cannot_sign_in_is_named_until_given_a_password(provision):
    assert "no way to sign in yet: ada." in provision(WITH_EMAIL)
    assert not User.objects.get().has_usable_password()

    assert provision(WITH_PASSWORD) == "user ada: updated (initial_password)\n"
    assert find_by_password("ada", SECRET)


def test_an_existing_account_keeps_its_password_and_its_other_tenants_are_named(provision, globex):
    join(globex, "ada", "viewer")

    assert "ada is an existing account, which is also in: globex." in provision(WITH_PASSWORD)
    assert find_by_password("ada", PASSWORD)


def test_a_namesake_is_not_handed_the_account_of_another_tenants_member(provision, globex):
    join(globex, "ada", "admin")

    assert "ada is a member of globex, and the file would change" in provision(WITH_EMAIL, expect=1)
    assert not User.objects.filter(email="ada@example.com").exists()

    listed_in_both = WITH_EMAIL.replace("acme:", "acme: {members: {ada: viewer}}, globex:")
    assert "user ada: updated (email" in provision(listed_in_both)
