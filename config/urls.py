"""Every address outside a tenant's site. The tenant middleware adds /t/<slug>/ for that tenant's members."""

from django.contrib.auth.views import LogoutView
from django.urls import URLPattern, URLResolver, include, path

from apps.portal.views import go_home
from apps.ui.sites import console
from apps.ui.views import ChangePassword, SignIn, report_health

urlpatterns: list[URLPattern | URLResolver] = [
    path("", go_home, name="home"),
    path("sign-in/", SignIn.as_view(), name="login"),
    path("sign-out/", LogoutView.as_view(), name="logout"),
    path("password/", ChangePassword.as_view(), name="password_change"),
    path("healthz", report_health, name="health"),
    path("admin/", console.urls),
    path("api/v1/", include("apps.portal.api")),
]
