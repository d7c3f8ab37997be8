from rest_framework.test import APIClient

from apps.permissions.tokens import create_token


def make_client(member, **options):
    """An API client that holds a new token of the member."""
    _, text = create_token(member=member, **options)
    return APIClient(headers={"Authorization": f"Bearer {text}"})
