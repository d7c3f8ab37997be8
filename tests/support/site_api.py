from apps.permissions.models import AuditEvent

SITE = "/api/v1/site/"


def read_all(client, route):
    """The rows of all of a list's pages."""
    rows, url = [], SITE + route
    while url:
        response = client.get(url)
        assert response.status_code == 200, response.content
        rows, url = rows + response.json()["results"], response.json()["next"]
    return rows


def pick(rows, *names):
    return [tuple(row[name] for name in names) if names[1:] else row[names[0]] for row in rows]


def list_api_entries():
    """What the site admin did through the API, oldest first, as (tenant, action)."""
    entries = AuditEvent.objects.filter(actor="site-admin", channel="api").order_by("id")
    return list(entries.values_list("tenant__slug", "action"))
