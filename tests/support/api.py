from rest_framework.test import APIClient

from apps.permissions.tokens import create_site_token, create_token


def make_client(member, **options):
    """An API client that holds a new token of the member."""
    _, text = create_token(member=member, **options)
    return APIClient(headers={"Authorization": f"Bearer {text}"})


def make_site_client(user, tenant="", **options):
    """An API client that holds a new site token of the user. In the tenant API it acts in `tenant`."""
    _, text = create_site_token(user=user, **options)
    return APIClient(headers={"Authorization": f"Bearer {text}", "Towpath-Tenant": tenant})
