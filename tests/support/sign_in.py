"""Drives the sign-in pages with Django's test client."""

import base64
import re
import time

from cryptography.hazmat.primitives.hashes import SHA1
from cryptography.hazmat.primitives.twofactor.totp import TOTP
from django.test import Client

from tests.support.cast import PASSWORD

NEW_PASSWORD = "tow rope and windlass"


def enter(name, password=PASSWORD, **request):
    """The response, whose `client` holds the session."""
    return Client().post("/sign-in/", {"login": name, "password": password}, **request)


def make_code(key):
    return TOTP(base64.b32decode(key), 6, SHA1(), 30).generate(int(time.time())).decode()


def turn_on_totp(client):
    """The key and the recovery codes."""
    client.post("/confirm/", {"password": PASSWORD})
    key = re.search(r'id="key">(\w+)', client.get("/two-step/on/").text)[1]
    shown = client.post("/two-step/on/", {"code": make_code(key)}, follow=True)
    return key, shown.context["unused_codes"]


def give_email(member, email):
    member.user.email = email
    member.user.save()


def find_path(message):
    return re.search(r"http://etl\.example\.com(/\S+)", message.body)[1]
