"""allauth's URLs are listed one by one, to leave out signing up and its own list of email addresses."""

from allauth.account import views as account
from allauth.mfa.base import views as mfa
from allauth.mfa.recovery_codes import views as codes
from allauth.mfa.totp.views import deactivate_totp
from django.contrib.auth.views import LogoutView
from django.urls import path
from django.views.decorators.cache import never_cache
from django.views.generic import TemplateView

from apps.signin.web import addresses, views

cancelled = TemplateView.as_view(template_name="socialaccount/authentication_error.html")

urlpatterns = [
    path("sign-in/", views.SignIn.as_view(), name="account_login"),
    path("sign-in/code/", mfa.authenticate, name="mfa_authenticate"),
    path("sign-in/switched-off/", account.account_inactive, name="account_inactive"),
    path("sign-in/cancelled/", cancelled, name="socialaccount_login_cancelled"),
    path("sign-in/<slug:provider_id>/start/", views.visit_provider, name="openid_connect_login"),
    path("sign-in/<slug:provider_id>/callback/", views.return_from_provider, name="openid_connect_callback"),
    path("sign-out/", LogoutView.as_view(), name="logout"),
    path("confirm/", account.reauthenticate, name="account_reauthenticate"),
    path("confirm/code/", mfa.reauthenticate, name="mfa_reauthenticate"),
    path("password/", views.ChangePassword.as_view(), name="password_change"),
    path("password/reset/", views.AskForReset.as_view(), name="account_reset_password"),
    path("password/reset/<uidb64>/<token>/", views.Reset.as_view(), name="password_reset_confirm"),
    path("email/", addresses.change_address, name="change_email"),
    path("email/confirm/<str:key>/", addresses.confirm, name="confirm_email"),
    path("two-step/", mfa.index, name="mfa_index"),
    path("two-step/on/", never_cache(views.ActivateTOTP.as_view()), name="mfa_activate_totp"),
    path("two-step/off/", deactivate_totp, name="mfa_deactivate_totp"),
    path("two-step/codes/", never_cache(codes.view_recovery_codes), name="mfa_view_recovery_codes"),
    path("two-step/codes/new/", codes.generate_recovery_codes, name="mfa_generate_recovery_codes"),
    path("join/<slug:key>/", views.Join.as_view(), name="invitation"),
]
