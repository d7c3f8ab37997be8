"""The addresses under /agent/."""

from django.urls import path, re_path

from apps.agents.api import views
from apps.engine.worker import wire

urlpatterns = [
    path(f"v1/{wire.POLL}", views.poll),
    path(f"v1/{wire.SIGN_OFF}", views.sign_off),
    re_path("", views.refuse_unknown),
]
