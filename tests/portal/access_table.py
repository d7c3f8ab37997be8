"""Every address, with each method that it serves: (method, route, statuses, and a body if it needs one).

Statuses are for viewer, operator, editor, admin, and a role that may do everything on lake and nothing else.
Anonymous users, outsiders and hidden rows need no entry: test_access.py works out what they must get.
"""

from uuid import UUID

from tests.support.cast import LOAD_PRICES


def everyone(status=200):
    return (status,) * 5


def operators(status=200, others=403):
    return (others, status, status, status, status)


def editors(status=200, others=403):
    return (others, others, status, status, status)


def deleters(status=200, others=403):
    return (others, others, others, status, status)


def admins(status=200, others=403):
    return (others, others, others, status, others)


def owner(status=200, *, admin=None):
    """The row is the operator's."""
    return (404, status, 404, admin or status, 404)


YES = {"post": "yes"}
IDS = {"ids": "{run},{hidden_run}"}
EXPORT = {"format": "csv", "rows": "all"}
CHANGE = {"connection": "warehouse", "table": "prices", "operation": "drop", "column": "name"}

CHANNEL = {"name": "new", "medium": "email", "recipients": ["ana@example.com"]}
CHANNEL_PAGES = [
    ("GET", "channels/", 200, {}),
    ("POST", "channels/{channel}/test/", 302, {}),
    *(
        row
        for route, body in {
            "channels/add/": CHANNEL,
            "channels/{channel}/change/": CHANNEL,
            "channels/{channel}/delete/": {},
            "channels/rules/add/": {"channel": "{channel}"},
            "channels/rules/{rule}/change/": {"channel": "{channel}"},
            "channels/rules/{rule}/delete/": {},
        }.items()
        for row in (("GET", route, 200, {}), ("POST", route, 302, body))
    ),
]


def in_console(text):
    """The console has a channel and a rule of its own."""
    return text.replace("{", "{site_")


TENANT = [
    ("GET", "", everyone()),
    ("GET", "jsi18n/", everyone()),
    *((method, f"new/{stage}", editors()) for method in ("GET", "POST") for stage in ("", "connection/")),
    *(
        (method, f"new/{stage}/", editors(302))
        for method in ("GET", "POST")
        for stage in ("choose", "tables", "preview", "load", "review")
    ),
    *((method, "import-labkey/", editors()) for method in ("GET", "POST")),
    ("GET", "search/", everyone(), {"q": "pri"}),
    ("GET", "retention/", admins()),
    ("POST", "retention/", admins(302), {"keep_runs_days": "500"}),
    ("GET", "uploads/", operators()),
    ("POST", "uploads/", editors()),
    ("GET", "uploads/{upload}/delete/", (404, 403, 200, 200, 200)),
    ("POST", "uploads/{upload}/delete/", (404, 403, 302, 302, 302)),
    ("GET", "pages/{page}/", everyone()),
    ("POST", "pages/{page}/arrange/", admins(302), {"part": "locks", "change": "remove"}),
    ("GET", "pages/{page}/rename/", admins()),
    ("POST", "pages/{page}/rename/", admins(302), {"title": "Night"}),
    ("GET", "pages/{page}/delete/", admins()),
    ("POST", "pages/{page}/delete/", admins(302)),
    ("POST", "page-admin/", admins(302), {"mode": "enter"}),
    ("GET", "page-admin/add/", admins()),
    ("POST", "page-admin/add/", admins(302), {"title": "Night"}),
    ("GET", "runs/", everyone()),
    ("GET", "runs/{run}/", everyone()),
    ("GET", "runs/{run}/log/", everyone()),
    ("GET", "runs/{run}/log/download/", everyone()),
    ("GET", "workflows/{workflow}/latest/", everyone(302)),
    ("GET", "workflows/{workflow}/schedule/latest/", everyone(302)),
    ("GET", "runs/{run}/menu/", everyone()),
    ("GET", "runs/{run}/trace/", everyone()),
    ("POST", "runs/{run}/note/", operators(204), {"text": "Seen"}),
    ("GET", "runs/{run}/stop/", everyone()),
    ("POST", "runs/{active_run}/stop/", operators(302)),
    ("GET", "runs/{run}/restart/", everyone()),
    ("POST", "runs/{run}/restart/", operators(302)),
    *((method, "runs/{run}/undo/", editors()) for method in ("GET", "POST")),
    ("GET", "runs/{run}/repair/", everyone()),
    ("POST", "runs/{run}/repair/", operators()),  # refused: it is no verify run
    *((method, "workflows/{workflow}/verify/", operators()) for method in ("GET", "POST")),  # it only appends
    *((method, "tables/{table}/verify/", everyone()) for method in ("GET", "POST")),  # no copy loaded it
    ("GET", "workflows/{workflow}/undo/", editors()),
    *((method, "workflows/{workflow}/backfill/", operators()) for method in ("GET", "POST")),
    ("GET", "runs/backfills/{backfill}/", everyone()),
    *(("GET", f"runs/backfills/{{backfill}}/{verb}/", operators()) for verb in ("stop", "retry", "resume")),
    ("POST", "runs/backfills/{backfill}/stop/", operators(302)),
    *(
        ("POST", f"runs/backfills/{{backfill}}/{verb}/", operators()) for verb in ("retry", "resume")
    ),  # refused
    ("GET", "runs/{run}/nodes/{node}/restart/", everyone()),
    ("POST", "runs/{run}/nodes/{node}/restart/", operators(302)),
    ("POST", "runs/{run}/nodes/{node}/reload/", operators(302)),
    ("GET", "runs/{run}/nodes/{node}/exception/", everyone()),
    ("GET", "runs/{run}/metrics.csv", everyone()),
    ("GET", "runs/{run}/file-metrics.csv", everyone()),
    ("GET", "runs/{run}/errors.zip", operators()),
    ("GET", "tasks/", everyone()),
    ("GET", "runs/{run}/delete/", everyone()),
    ("POST", "runs/{run}/delete/", deleters(302)),
    *(("GET", f"runs/{verb}/", everyone(), IDS) for verb in ("stop", "restart", "delete")),
    *(("POST", f"runs/{verb}/", everyone(302), IDS) for verb in ("stop", "restart", "delete")),
    ("POST", "runs/export/", everyone(), EXPORT),
    ("GET", "exports/{export}/", owner(admin=404)),
    ("GET", "exports/{export}/file/", owner(admin=404)),
    ("GET", "monitoring/", everyone()),
    ("GET", "monitoring/sources/warehouse/", everyone()),
    ("GET", "monitoring/workflows/{workflow}/", everyone()),
    ("GET", "tables/", everyone()),
    ("GET", "tables/{table}/", everyone()),
    ("GET", "locks/", everyone()),
    ("GET", "locks/{lock}/release/", admins()),
    ("POST", "locks/{lock}/release/", admins()),  # refused: it only waits
    ("GET", "alerts/", everyone()),
    ("GET", "alerts/{incident}/dismiss/", operators()),
    ("POST", "alerts/{incident}/dismiss/", operators(302), {"confirmation": "{run}"}),
    ("GET", "alerts/mute/", operators()),
    ("POST", "alerts/mute/", operators()),
    ("GET", "workflows/{workflow}/mute/", operators()),
    ("POST", "workflows/{workflow}/mute/", operators(302), {"hours": "1"}),
    *((method, route, admins(status), body) for method, route, status, body in CHANNEL_PAGES),
    ("GET", "schedules/", everyone()),
    *(("GET", f"schedules/{state}/", everyone(), {"ids": "{workflow_ids}"}) for state in ("on", "off")),
    *(("POST", f"schedules/{state}/", everyone(302), {"ids": "{workflow_ids}"}) for state in ("on", "off")),
    ("GET", "agents/", everyone()),
    ("GET", "agents/default/runs/", everyone()),
    ("GET", "workflows/", everyone()),
    ("GET", "workflows/{workflow}/", everyone()),
    ("POST", "workflows/{workflow}/schedule/", operators(302), {"enabled": "true"}),
    ("GET", "workflows/{workflow}/run/", operators()),
    ("POST", "workflows/{workflow}/run/", operators(302)),
    ("GET", "workflows/{workflow}/options/", operators()),
    ("POST", "workflows/{workflow}/options/", operators(302), {"scope": "workflow"}),
    ("GET", "archive/", everyone()),
    ("GET", "editor/", editors()),
    ("POST", "editor/", editors()),
    ("POST", "editor/check/", editors(), {"source": "name: x"}),
    ("GET", "workflows/{workflow}/edit/", operators()),
    ("GET", "editor/tests/{run}/", everyone()),
    ("POST", "workflows/{workflow}/edit/", editors()),
    ("GET", "workflows/{workflow}/versions/", operators()),
    *(("GET", f"workflows/{{workflow}}/{verb}/", editors()) for verb in ("archive", "restore")),
    *(("POST", f"workflows/{{workflow}}/{verb}/", editors(302)) for verb in ("archive", "restore")),
    ("GET", "workflows/{workflow}/alter/", editors()),
    ("POST", "workflows/{workflow}/alter/", editors()),
    ("GET", "workflows/{workflow}/menu/", everyone()),
    ("GET", "workflows/{workflow}/range/", editors()),
    ("POST", "workflows/{workflow}/range/", editors(302), {"start": "1"}),
    ("GET", "workflows/{workflow}/reset/", editors()),
    ("POST", "workflows/{workflow}/reset/", editors(302)),
    ("GET", "workflows/{workflow}/truncate/", editors()),
    ("POST", "workflows/{workflow}/truncate/", editors()),  # refused: the hidden workflow writes its table
    ("GET", "workflows/{workflow}/watermarks/load/", editors()),
    ("POST", "workflows/{workflow}/watermarks/load/", editors(302), {"value": "1"}),
    ("GET", "connections/", operators()),
    ("GET", "connections/add/", editors()),
    ("POST", "connections/add/", editors()),
    ("GET", "connections/{connection}/change/", operators()),
    ("POST", "connections/{connection}/change/", editors()),
    ("GET", "connections/{connection}/delete/", editors()),
    ("POST", "connections/{connection}/delete/", editors(302), YES),
    ("GET", "members/", admins()),
    ("GET", "members/add/", everyone(403)),
    ("POST", "members/add/", everyone(403)),
    ("GET", "members/{member}/change/", admins()),
    ("POST", "members/{member}/change/", admins(302), {"role": "{role}"}),
    ("GET", "members/{member}/delete/", admins()),
    ("POST", "members/{member}/delete/", admins(302), YES),
    ("GET", "members/invite/", admins()),
    ("POST", "members/invite/", admins(), {"email": "bo@example.com", "role": "viewer"}),
    ("GET", "members/sign-in/", admins()),
    ("POST", "members/sign-in/", admins(302)),
    ("POST", "invitations/{invitation}/withdraw/", admins(302)),
    ("GET", "audit/", admins()),
    ("POST", "audit/export/", admins(), EXPORT),
    ("GET", "roles/", admins()),
    ("GET", "roles/add/", admins()),
    ("POST", "roles/add/", admins(302), {"name": "new"}),
    ("GET", "roles/{role}/change/", admins()),
    ("POST", "roles/{role}/change/", admins(302), {"name": "new"}),
    ("GET", "roles/{role}/delete/", admins()),
    ("POST", "roles/{role}/delete/", admins(302), YES),
    ("GET", "tokens/", everyone()),
    ("GET", "tokens/add/", everyone()),
    ("POST", "tokens/add/", everyone(), {"name": "new"}),
    ("GET", "tokens/{token}/change/", owner()),
    ("POST", "tokens/{token}/change/", everyone(403)),
    ("GET", "tokens/{token}/delete/", owner()),
    ("POST", "tokens/{token}/delete/", owner(302), YES),
]

API = [
    ("GET", "nothing/", everyone(404)),
    ("GET", "workflows/", everyone()),
    (
        "POST",
        "workflows/",
        editors(),
        {"definition": LOAD_PRICES.replace("{", "{{").replace("}", "}}"), "base_version": 1},
    ),
    *(("POST", route, (403, 400, 400, 400, 403)) for route in ("lineage", "lineage/batch")),
    ("POST", "definitions/check/", editors(400), {"definition": "name: x"}),
    ("GET", "workflows/{workflow}/versions/", operators()),
    ("POST", "workflows/{workflow}/test/", editors(400), {"definition": "name: x"}),
    ("POST", "workflows/{workflow}/revert/", editors(), {"version": 1, "base_version": 1}),
    *(("POST", f"workflows/{{workflow}}/{verb}/", editors()) for verb in ("archive", "restore")),
    ("GET", "workflows/{workflow}/", everyone()),
    ("POST", "workflows/{workflow}/run/", operators(202)),
    ("POST", "workflows/{workflow}/alter/", editors(202), {**CHANGE, "when_free": True, "force": True}),
    ("POST", "workflows/{workflow}/schedule/", operators(), {"enabled": True}),
    ("POST", "workflows/{workflow}/listener/", operators(409)),
    ("GET", "workflows/{workflow}/reset/", editors(), {"truncate": "true"}),
    ("POST", "workflows/{workflow}/reset/", editors(202)),
    ("GET", "workflows/{workflow}/watermarks/", everyone()),
    ("POST", "workflows/{workflow}/watermarks/", editors(202), {"step": "load", "value": "1"}),
    ("GET", "schedules/", everyone()),
    ("POST", "schedules/switch/", everyone(), {"workflows": ["{workflow}"], "enabled": True}),
    ("GET", "agents/", everyone()),
    ("GET", "status/", everyone()),
    ("GET", "locks/", everyone()),
    ("POST", "locks/{lock}/release/", admins(409)),  # it only waits
    ("GET", "runs/", everyone()),
    *(("GET", route, everyone()) for route in ("alerts/", "alert-mutes/")),
    ("POST", "alerts/{incident}/dismiss/", operators(204)),
    ("POST", "workflows/{workflow}/mute/", operators(204), {"hours": 1}),
    *(("GET", f"alert-{things}/", admins()) for things in ("channels", "rules", "deliveries")),
    ("POST", "alert-channels/", admins(201), CHANNEL),
    ("PUT", "alert-channels/{channel}/", admins(), CHANNEL),
    ("DELETE", "alert-channels/{channel}/", admins(204)),
    ("POST", "alert-channels/{channel}/test/", admins(202)),
    ("POST", "alert-rules/", admins(201), {"channel": "{channel}"}),
    ("PUT", "alert-rules/{rule}/", admins(), {"channel": "{channel}"}),
    ("DELETE", "alert-rules/{rule}/", admins(204)),
    ("GET", "runs/export.csv", everyone()),
    ("GET", "exports/{export}/", owner(admin=404)),
    ("GET", "exports/{export}/file/", owner(admin=404)),
    ("GET", "runs/{run}/", everyone()),
    ("PATCH", "runs/{run}/", operators(), {"note": "Seen"}),
    ("DELETE", "runs/{run}/", deleters(204)),
    ("POST", "runs/{active_run}/stop/", operators()),
    ("GET", "runs/{run}/restart/", everyone()),
    ("POST", "runs/{run}/restart/", operators(202)),
    ("GET", "runs/{run}/undo/", editors()),
    ("POST", "runs/{run}/undo/", editors(409)),
    ("POST", "runs/{run}/repair/", operators(409)),
    ("GET", "runs/{run}/verification/", everyone(409)),
    ("POST", "workflows/{workflow}/verify/", operators(409)),
    ("POST", "workflows/{workflow}/backfill/", operators(409), {"from": "2024-03-01", "to": "2024-03-02"}),
    ("GET", "workflows/{workflow}/calendar/", everyone(409)),  # it reads no date
    ("GET", "backfills/", everyone()),
    ("GET", "backfills/{backfill}/", everyone()),
    ("POST", "backfills/{backfill}/stop/", operators(202)),
    ("POST", "backfills/{backfill}/retry/", operators(409)),
    ("POST", "tables/{table}/verify/", everyone(409)),
    *(("GET", f"tables/{{table}}/{history}/", everyone()) for history in ("verifications", "schema-changes")),
    *(
        ("POST", f"runs/{v}/", everyone(), {"ids": ["{run}", "{hidden_run}"]})
        for v in ("stop", "restart", "delete")
    ),
    ("GET", "runs/{run}/nodes/", everyone()),
    ("GET", "runs/{run}/metrics/", everyone()),
    ("GET", "runs/{run}/metrics/download/", everyone()),
    ("GET", "runs/{run}/files/", everyone()),
    ("GET", "runs/{run}/files/download/", everyone()),
    ("GET", "runs/{run}/tables/", everyone()),
    ("GET", "runs/{run}/replication/", everyone()),
    ("GET", "runs/{run}/tasks/", everyone()),
    ("GET", "runs/{run}/errors/", everyone()),
    ("GET", "runs/{run}/rejects/download/", operators()),
    ("GET", "tasks/", everyone()),
    ("GET", "runs/{run}/log/", everyone()),
    ("GET", "runs/{run}/log/download/", everyone()),
    ("GET", "runs/{run}/rejects/", operators()),
    ("GET", "runs/{run}/rejects/summary/", everyone()),
    ("POST", "runs/{run}/rejects/reload/", operators(400)),
    ("GET", "roles/", admins()),
    ("POST", "roles/", admins(201), {"name": "new", "grants": {}}),
    ("GET", "roles/{role_name}/", admins()),
    ("PATCH", "roles/{role_name}/", admins(), {"own_runs_only": True}),
    ("DELETE", "roles/{role_name}/", admins(204)),
    ("GET", "monitoring/", everyone()),
    ("GET", "tables/", everyone()),
    ("GET", "tables/{table}/", everyone()),
    ("GET", "tables/{table}/loads/", everyone()),
    ("GET", "search/", everyone(), {"q": "pri"}),
    ("GET", "tenant/", everyone()),
    ("PATCH", "tenant/", admins(), {"required_sign_in": ""}),
    ("GET", "allowances/", everyone(403)),
    ("POST", "allowances/", everyone(403), {"kind": "folder", "value": "/srv"}),
    ("DELETE", "allowances/{allowance}/", everyone(403)),
    ("GET", "members/", admins()),
    ("POST", "members/", everyone(403), {"username": "outsider", "role": "viewer"}),
    ("PUT", "members/{member}/", admins(), {"role": "viewer"}),
    ("DELETE", "members/{member}/", admins(204)),
    ("GET", "invitations/", admins()),
    ("POST", "invitations/", admins(201), {"email": "bo@example.com", "role": "viewer"}),
    ("DELETE", "invitations/{invitation}/", admins(204)),
    ("GET", "tokens/", everyone()),
    ("POST", "tokens/", everyone(201), {"name": "new"}),
    ("DELETE", "tokens/{token}/", owner(204)),
    ("GET", "audit/", admins()),
    ("GET", "audit/export.csv", admins()),
    ("GET", "workflow-types/", everyone()),
    ("POST", "definitions/from-labkey/", editors(400)),
    ("GET", "retention/", everyone()),
    ("PATCH", "retention/", admins(), {"keep_runs_days": 500}),
    ("GET", "pages/", everyone()),
    ("POST", "pages/", admins(201), {"title": "Night"}),
    ("GET", "pages/{page}/", everyone()),
    ("PATCH", "pages/{page}/", admins(), {"parts": []}),
    ("DELETE", "pages/{page}/", admins(204)),
    ("GET", "web-parts/", everyone()),
    ("GET", "connections/", everyone()),
    ("POST", "connections/", editors(400), {"name": "new", "url": "nowhere"}),
    ("GET", "connections/{connection_name}/", operators(others=404)),
    ("PATCH", "connections/{connection_name}/", (404, 403, 200, 200, 200), {"description": "Drops"}),
    ("DELETE", "connections/{connection_name}/", (404, 403, 204, 204, 204)),
    ("POST", "connections/{connection_name}/test/", (404, 403, 409, 409, 409)),
    ("GET", "connections/{connection_name}/tables/", (404, 403, 409, 409, 409)),
    ("POST", "connections/{connection_name}/preview/", (404, 403, 409, 409, 409), {"path": "a.csv"}),
    *(("POST", route, editors(400)) for route in ("definitions/draft/", "addresses/test/")),
    ("POST", "site-database/", editors(400), {"name": "unknown"}),
    ("GET", "uploads/", everyone()),
    ("POST", "uploads/", editors(400)),
    ("GET", "uploads/{upload_name}/", operators(others=404)),
    ("DELETE", "uploads/{upload_name}/", (404, 403, 204, 204, 204)),
]


def forms(route, key, *, change=200, delete=(200, 302)):
    """The addresses of a model in the console. The forms are sent empty, so they come back."""
    return [
        ("GET", f"{route}/", 200),
        ("GET", f"{route}/add/", 200),
        ("POST", f"{route}/add/", 200),
        ("GET", f"{route}/{key}/change/", 200),
        ("POST", f"{route}/{key}/change/", change),
        ("GET", f"{route}/{key}/delete/", delete[0]),
        ("POST", f"{route}/{key}/delete/", delete[1], YES),
    ]


# The status is the site admin's. Every other user gets 403.
CONSOLE = [
    ("GET", "", 200),
    ("GET", "search/", 200, {"q": "pri"}),
    ("GET", "causes/gone/", 200),
    ("GET", "causes/gone/restart/", 200),
    ("POST", "causes/gone/restart/", 200, {"confirmation": "{run}:0:0"}),
    ("GET", "runs/", 200),
    ("GET", "jsi18n/", 200),
    ("GET", "alerts/", 200),
    *(
        (method, in_console(route), status, {"channel": "{site_channel}"} if "channel" in body else body)
        for method, route, status, body in CHANNEL_PAGES
    ),
    ("GET", "locks/", 200),
    ("GET", "slots/", 200),
    ("GET", "slots/{subscription}/forget/", 200),
    ("POST", "slots/{subscription}/forget/", 302),
    ("GET", "tasks/", 200),
    ("GET", "monitoring/", 200),
    ("GET", "schedules/", 200),
    ("GET", "agents/default/runs/", 200),
    *(("GET", f"runs/{verb}/", 200, IDS) for verb in ("stop", "restart", "delete")),
    *(("POST", f"runs/{verb}/", 302, IDS) for verb in ("stop", "restart", "delete")),
    *(("GET", f"schedules/{state}/", 200, {"ids": "{workflow_ids}"}) for state in ("on", "off")),
    *(("POST", f"schedules/{state}/", 302, {"ids": "{workflow_ids}"}) for state in ("on", "off")),
    ("POST", "runs/export/", 200, EXPORT),
    ("GET", "exports/{export}/", 404),
    ("GET", "exports/{export}/file/", 404),
    ("GET", "audit/", 200),
    ("POST", "audit/export/", 200, EXPORT),
    ("GET", "provision/", 200),
    ("POST", "provision/", 200, {"file": "tenants:\n  new:"}),
    ("GET", "users/{user}/password/", 200),
    ("POST", "users/{user}/password/", 200),
    *forms("tenants", "{tenant}", delete=(200, 200)),  # The slug is not given.
    *(("GET", f"tenants/{{tenant}}/{verb}/", 200) for verb in ("suspend", "resume")),
    *(("POST", f"tenants/{{tenant}}/{verb}/", 302) for verb in ("suspend", "resume")),
    *forms("users", "{user}", delete=(403, 403)),
    *forms("members", "{member}"),
    *forms("types", "lake", change=302, delete=(403, 403)),
    *forms("connections", "{connection}"),
    *forms("allowed", "{allowance}", change=403),
    ("GET", "agents/far/tokens/", 200),
    ("POST", "agents/far/tokens/", 200),
    ("GET", "agents/far/tokens/{agent_token}/revoke/", 200),
    ("POST", "agents/far/tokens/{agent_token}/revoke/", 302),
    *forms("agents", "{agent}", change=302),
    *forms("tokens", "{site_token}", change=403),
    *(
        row
        for model, key in {
            "workflows": "workflow_id",
            "runs": "run",
            "nodes": "node",
            "locks": "lock",
        }.items()
        for row in (
            ("GET", f"records/{model}/", 200),
            ("GET", f"records/{model}/{{{key}}}/change/", 200),
            ("POST", f"records/{model}/{{{key}}}/change/", 403),
        )
    ),
]

# Under /api/v1/site/. The status is a site token's, and test_access.py works out what other tokens must get.
SITE_API = [
    ("POST", "provision/", 200, {"file": "tenants:\n  new:"}),
    *(
        ("GET", f"{things}/", 200)
        for things in (
            *("users", "members", "tokens", "audit", "connections", "allowances", "workflow-types"),
            *("workflows", "schedules", "runs", "nodes", "tasks", "locks", "lags", "slots", "agents"),
            *("processes", "health", "monitoring", "status", "tenants"),
            *("alerts", "alert-channels", "alert-rules", "alert-deliveries"),
        )
    ),
    ("POST", "tenants/", 201, {"slug": "new"}),
    ("GET", "tenants/acme/", 200),
    ("PATCH", "tenants/acme/", 200, {"name": "New"}),
    *(("POST", f"tenants/acme/{verb}/", 200) for verb in ("suspend", "resume")),
    ("GET", "tenants/acme/delete/", 200),
    ("POST", "tenants/acme/delete/", 400, {"slug": "another"}),
    ("POST", "users/", 201, {"username": "new"}),
    ("GET", "users/{user}/", 200),
    ("PATCH", "users/{user}/", 200, {"active": False}),
    ("POST", "users/{user}/password/", 204, {"password": None}),
    ("GET", "search/", 200, {"q": "pri"}),
    ("GET", "causes/", 200),
    ("POST", "causes/restart/", 200, {"confirmation": "{run}:0:0"}),
    ("POST", "tokens/", 201, {"name": "new"}),
    ("DELETE", "tokens/{site_token}/", 204),
    ("GET", "audit/export.csv", 200),
    ("POST", "allowances/", 201, {"tenant": "acme", "kind": "folder", "value": "/srv"}),
    ("DELETE", "allowances/{allowance}/", 204),
    ("POST", "workflow-types/", 201, {"name": "new"}),
    ("PATCH", "workflow-types/lake/", 200, {"description": "Raw"}),
    ("GET", "workflows/{workflow_id}/", 200),
    ("POST", "schedules/switch/", 200, {"ids": ["{workflow_id}"], "enabled": True}),
    ("GET", "runs/{run}/", 200),
    *(("POST", f"runs/{verb}/", 200, {"ids": ["{run}"]}) for verb in ("stop", "restart", "delete")),
    ("GET", "runs/export.csv", 200),
    ("GET", "exports/{export}/", 404),  # It is a tenant's.
    ("GET", "exports/{export}/file/", 404),
    ("GET", "nodes/{node}/", 200),
    ("POST", "locks/{lock}/release/", 409),  # it only waits
    ("POST", "slots/{subscription}/forget/", 204),
    ("POST", "agents/", 201, {"name": "new", "tenants": ["acme"]}),
    ("GET", "agents/far/", 200),
    ("PATCH", "agents/far/", 200, {"description": "Remote"}),
    ("DELETE", "agents/far/", 204),
    ("GET", "agents/far/tokens/", 200),
    ("POST", "agents/far/tokens/", 201),
    ("DELETE", "agents/far/tokens/{agent_token}/", 204),
    ("GET", "agents/default/runs/", 200),
    ("POST", "alerts/{incident}/dismiss/", 204),
    ("POST", "alert-channels/", 201, CHANNEL),
    ("PUT", "alert-channels/{site_channel}/", 200, CHANNEL),
    ("DELETE", "alert-channels/{site_channel}/", 204),
    ("POST", "alert-channels/{site_channel}/test/", 202),
    ("POST", "alert-rules/", 201, {"channel": "{site_channel}"}),
    ("PUT", "alert-rules/{site_rule}/", 200, {"channel": "{site_channel}"}),
    ("DELETE", "alert-rules/{site_rule}/", 204),
]

# The statuses are for an anonymous user, and for anyone who is signed in.
ROOT = [
    ("GET", "", (302, 302)),
    ("GET", "api/", (200, 200)),
    ("GET", "api/openapi.json", (200, 200)),
    ("GET", "metrics", (404, 404)),
    ("GET", "healthz", (200, 200)),
    *(
        ("POST", f"agent/v1/{call}", (401, 401))
        for call in ("poll", "sign-off", "requests/1/answer", "requests/1/calls/take_turn", "nothing")
    ),
    *(
        ("POST", f"agent/v1/claims/1/{UUID(int=1)}/{call}", (401, 401))
        for call in ("order", "calls/beat", "ending")
    ),
    ("GET", "schema/workflow.json", (200, 200)),
    ("GET", "sign-in/", (200, 302)),
    ("POST", "sign-in/", (200, 302)),
    ("GET", "password/", (302, 200)),
    ("POST", "password/", (302, 200)),
    ("POST", "sign-out/", (302, 302)),
    ("GET", "sign-in/switched-off/", (200, 200)),
    ("GET", "sign-in/cancelled/", (200, 200)),
    ("POST", "sign-in/sso/start/", (404, 404)),
    ("GET", "sign-in/sso/callback/", (404, 404)),
    ("GET", "two-step/", (302, 200)),
    ("GET", "two-step/codes/", (302, 404)),
    *(
        (method, route, statuses)
        for method in ("GET", "POST")
        for route, statuses in {
            "sign-in/code/": (302, 302),
            "confirm/": (302, 200),
            "confirm/code/": (302, 302),
            "password/reset/": (200, 200),
            "password/reset/MQ/wrong/": (200, 200),
            "email/": (302, 200),
            "email/confirm/wrong/": (302, 403),
            "two-step/on/": (302, 302),
            "two-step/off/": (302, 404),
            "two-step/codes/new/": (302, 302),
            "join/wrong/": (404, 404),
        }.items()
    ),
]
