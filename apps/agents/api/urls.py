"""The addresses under /agent/."""

from django.urls import path, re_path

from apps.agents.api import views
from apps.engine.worker import wire

QUESTION = "^v1/requests/(?P<question>[A-Za-z0-9_:.-]{1,1000})/"

urlpatterns = [
    path(f"v1/{wire.POLL}", views.poll),
    path(f"v1/{wire.SIGN_OFF}", views.sign_off),
    re_path(f"{QUESTION}answer$", views.answer),
    re_path(f"{QUESTION}{wire.CALLS}(?P<name>[a-z_]+)$", views.call_store),
    re_path("", views.refuse_unknown),
]
