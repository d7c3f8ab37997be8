"""A page that is added to the site console needs its calls here, or a reason to have none."""

import re

from django.urls import URLResolver, get_resolver

from apps.permissions.api.base import SiteView
from apps.portal.api.reference import describe_api
from apps.ui.sites import console

# By the name of the page's URL. A path outside site/ is called with the header Towpath-Tenant.
CALLS = {
    "index": "GET site/status/, GET site/causes/",
    "search": "GET site/search/",
    "cause": "GET site/causes/",
    "restart_cause": "POST site/causes/restart/",
    "runs": "GET site/runs/",
    **{f"{verb}_runs": f"POST site/runs/{verb}/" for verb in ("stop", "restart", "delete")},
    "export": "GET site/runs/export.*",
    "export_progress": "GET site/exports/*/",
    "export_file": "GET site/exports/*/file/",
    "monitoring": "GET site/monitoring/, GET site/health/",
    "tasks": "GET site/tasks/, GET site/lags/",
    "schedules": "GET site/schedules/",
    **dict.fromkeys(["switch_on", "switch_off"], "POST site/schedules/switch/"),
    "locks": "GET site/locks/, POST site/locks/*/release/",
    "leftover_slots": "GET site/slots/",
    "forget_slot": "POST site/slots/*/forget/",
    "alerts": "GET site/alerts/, POST site/alerts/*/dismiss/, POST workflows/*/mute/",
    "channels": "GET site/alert-channels/, GET site/alert-rules/, GET site/alert-deliveries/",
    **{f"add_{thing}": f"POST site/alert-{thing}s/" for thing in ("channel", "rule")},
    **{f"change_{thing}": f"PUT site/alert-{thing}s/*/" for thing in ("channel", "rule")},
    **{f"delete_{thing}": f"DELETE site/alert-{thing}s/*/" for thing in ("channel", "rule")},
    "test_channel": "POST site/alert-channels/*/test/",
    "audit": "GET site/audit/",
    "audit_export": "GET site/audit/export.*",
    "agents": "GET site/agents/, GET site/processes/",
    "agent": "GET site/agents/*/, GET site/agents/*/runs/",
    "agent_tokens": "GET site/agents/*/tokens/, POST site/agents/*/tokens/",
    "revoke_agent_token": "DELETE site/agents/*/tokens/*/",
    "workflows_agent_changelist": "GET site/agents/",
    "workflows_agent_add": "POST site/agents/",
    "workflows_agent_change": "PATCH site/agents/*/",
    "workflows_agent_delete": "DELETE site/agents/*/",
    "tenants_tenant_changelist": "GET site/tenants/",
    "tenants_tenant_add": "POST site/tenants/",
    "tenants_tenant_change": "GET site/tenants/*/, PATCH site/tenants/*/",
    **{f"{verb}_tenant": f"POST site/tenants/*/{verb}/" for verb in ("suspend", "resume")},
    "delete_tenant": "GET site/tenants/*/delete/, POST site/tenants/*/delete/",
    "provision": "POST site/provision/",
    "auth_user_changelist": "GET site/users/",
    "auth_user_add": "POST site/users/",
    "auth_user_change": "GET site/users/*/, PATCH site/users/*/",
    "auth_user_password_change": "POST site/users/*/password/",
    "permissions_member_changelist": "GET site/members/",
    "permissions_member_add": "POST members/",
    "permissions_member_change": "PUT members/*/",
    "permissions_member_delete": "DELETE members/*/",
    **dict.fromkeys(["permissions_token_changelist", "permissions_token_change"], "GET site/tokens/"),
    "permissions_token_add": "POST site/tokens/",
    "permissions_token_delete": "DELETE site/tokens/*/",
    "permissions_workflowtype_changelist": "GET site/workflow-types/",
    "permissions_workflowtype_add": "POST site/workflow-types/",
    "permissions_workflowtype_change": "PATCH site/workflow-types/*/",
    "connections_connection_changelist": "GET site/connections/",
    "connections_connection_add": "POST connections/",
    "connections_connection_change": "GET connections/*/, PATCH connections/*/",
    "connections_connection_delete": "DELETE connections/*/",
    **dict.fromkeys(
        ["connections_allowance_changelist", "connections_allowance_change"], "GET site/allowances/"
    ),
    "connections_allowance_add": "POST site/allowances/",
    "connections_allowance_delete": "DELETE site/allowances/*/",
    **{
        f"{thing}s_{thing}_changelist": f"GET site/{thing}s/" for thing in ("workflow", "run", "node", "lock")
    },
    **{f"{thing}s_{thing}_change": f"GET site/{thing}s/*/" for thing in ("workflow", "run", "node")},
}
REASONS = {
    "jsi18n": "It is a script for the browser.",
    "locks_lock_change": "It shows nothing that the list does not.",
    "auth_user_delete": "The page always refuses.",
    "permissions_workflowtype_delete": "The page always refuses.",
}


def list_patterns(patterns, above=""):
    for pattern in patterns:
        route = above + str(pattern.pattern).removeprefix("^")
        if isinstance(pattern, URLResolver):
            yield from list_patterns(pattern.url_patterns, route)
        else:
            yield route, pattern


def test_every_page_has_its_calls_or_a_reason():
    pages = {
        pattern.name or route
        for route, pattern in list_patterns(console.get_urls())
        if not route.endswith("<path:object_id>/")  # The admin sends OBJECT/ on to OBJECT/change/.
    }

    assert pages == {*CALLS, *REASONS}


def test_each_of_those_calls_exists():
    described = {
        f"{method.upper()} {re.sub('{.*?}', '*', path.removeprefix('/api/v1/'))}"
        for path, item in describe_api()["paths"].items()
        for method in item
    }

    assert {call for calls in CALLS.values() for call in calls.split(", ")} - described == set()


def test_site_views_are_under_site_and_nothing_else_is():
    for route, pattern in list_patterns(get_resolver().url_patterns):
        is_site_view = issubclass(getattr(pattern.callback, "cls", object), SiteView)
        assert is_site_view == route.startswith("api/v1/site/"), route
