"""The addresses under /agent/."""

from django.urls import path, re_path

from apps.agents.api import views
from apps.engine.worker import wire

CLAIM = "^v1/claims/(?P<node>[0-9]{1,18})/(?P<claim>[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12})/"
QUESTION = "^v1/requests/(?P<question>[A-Za-z0-9_:.-]{1,1000})/"

urlpatterns = [
    path(f"v1/{wire.POLL}", views.poll),
    path(f"v1/{wire.SIGN_OFF}", views.sign_off),
    re_path(f"{CLAIM}{wire.ORDER}$", views.order),
    re_path(f"{CLAIM}{wire.CALLS}(?P<name>[a-z_]+)$", views.call),
    re_path(f"{CLAIM}{wire.ENDING}$", views.end),
    re_path(f"{QUESTION}answer$", views.answer),
    re_path(f"{QUESTION}{wire.CALLS}(?P<name>[a-z_]+)$", views.call_store),
    re_path("", views.refuse_unknown),
]
