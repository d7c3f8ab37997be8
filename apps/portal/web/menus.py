"""The menus of a tenant's site and of the console. What someone needs in an incident comes first."""

from dataclasses import replace

from django.http import HttpRequest

from apps.portal.web.layouts import list_shown_pages
from apps.ui.requests import TenantRequest
from apps.ui.sites import MenuEntry, MenuGroup

MAX_UNFOLDED_PAGES = 5

# The pages that both sites have: the name of the address, the icon and the keywords.
SHARED = {
    "Alerts": ("alerts", "notifications", "incidents failures problems mute"),
    "Monitoring": ("monitoring", "monitoring", "dashboard charts records rejected rows sources"),
    "Running tasks": ("tasks", "speed", "active steps workers progress"),
    "Locks": ("locks", "lock", "blocked waiting force release"),
    "Schedules": ("schedules", "calendar_clock", "cron triggers pause enable"),
    "Agents": ("agents", "dns", "workers queues machines"),
    "Connections": ("connections_connection_changelist", "database", "databases sources targets credentials"),
    "Members": ("permissions_member_changelist", "group", "users people team invite invitations"),
    "Alert channels": ("channels", "forward_to_inbox", "notifications email slack webhooks rules"),
    "Audit trail": ("audit", "history", "log activity changes"),
}
RUN_KEYWORDS = "runs processed jobs history executions logs errors"
TOKEN_KEYWORDS = "api keys bearer"
API_REFERENCE = MenuEntry("API reference", "api-reference", "api", "rest openapi swagger documentation")
ACCOUNT = [
    MenuEntry("Change password", "password_change", "password", "account", is_listed=False),
    MenuEntry("Email address", "change_email", "mail", "account", is_listed=False),
    MenuEntry("Two-step sign-in", "mfa_index", "shield_lock", "account 2fa mfa totp", is_listed=False),
]


def _list_shared(site: str, *titles: str, is_permitted: bool = True) -> list[MenuEntry]:
    return [
        MenuEntry(title, f"{site}:{name}", icon, keywords, is_permitted)
        for title, (name, icon, keywords) in zip(titles, map(SHARED.__getitem__, titles), strict=True)
    ]


def make_tenant_menu(request: TenantRequest) -> list[MenuGroup]:
    member = request.member
    is_admin, may_edit, may_view_objects = member.is_admin, member.may("edit"), member.may("view_objects")
    _, *pages = list_shown_pages(request)
    home = MenuEntry("Home", "tenant:index", "home", "overview health freshness")
    investigate = [
        *_list_shared("tenant", "Alerts"),
        MenuEntry("Runs", "tenant:runs", "history", RUN_KEYWORDS, covers=("exports/",)),
        *_list_shared("tenant", "Monitoring"),
        MenuEntry("Tables", "tenant:tables", "table", "lineage targets datasets verified"),
    ]
    transforms = MenuEntry(
        "Data Transforms", "tenant:workflows", "account_tree", "workflows pipelines etl dags"
    )
    operate = [
        replace(transforms, covers=("archive/",)),
        MenuEntry("Archived workflows", "tenant:archived_workflows", "archive", is_listed=False),
        *_list_shared("tenant", "Running tasks", "Locks", "Schedules", "Agents"),
    ]
    own = [MenuEntry(page.title, "tenant:page", "dashboard", args=(page.slug,)) for page in pages]
    editor = MenuEntry("Write a workflow in YAML", "tenant:write_workflow", "code", "editor new", may_edit)
    new = MenuEntry("New workflow", "tenant:wizard_source", "add_circle", "create wizard replicate", may_edit)
    build = [
        replace(new, covers=("editor/",)),
        replace(editor, is_listed=False),
        *_list_shared("tenant", "Connections", is_permitted=may_view_objects),
        MenuEntry("Uploads", "tenant:uploads", "upload_file", "files csv excel", may_view_objects),
        MenuEntry("Import from LabKey", "tenant:import_labkey", "input", "convert xml", may_edit),
    ]
    manage = [
        *_list_shared("tenant", "Members", is_permitted=is_admin),
        MenuEntry("Roles", "tenant:permissions_role_changelist", "badge", "permissions access", is_admin),
        *_list_shared("tenant", "Alert channels", is_permitted=is_admin),
        MenuEntry("Retention", "tenant:retention", "auto_delete", "keep delete purge", is_admin),
        *_list_shared("tenant", "Audit trail", is_permitted=is_admin),
    ]
    tokens = MenuEntry("Tokens", "tenant:permissions_token_changelist", "key", TOKEN_KEYWORDS)
    return [
        MenuGroup("", [replace(home, covers=("page-admin/",)), *ACCOUNT]),
        MenuGroup("Investigate", investigate),
        MenuGroup("Operate", operate),
        MenuGroup("Pages", own, is_folded=len(own) > MAX_UNFOLDED_PAGES),
        MenuGroup("Build", build),
        MenuGroup("Manage", manage, is_folded=True),
        MenuGroup("Automate", [tokens, API_REFERENCE], is_folded=True),
    ]


def make_console_menu(request: HttpRequest) -> list[MenuGroup]:
    fleet = MenuEntry("Fleet", "admin:index", "grid_view", "home overview health freshness stale causes")
    investigate = [
        MenuEntry("All Job Histories", "admin:runs", "history", RUN_KEYWORDS, covers=("exports/",)),
        *_list_shared("admin", "Alerts", "Monitoring"),
    ]
    set_up = [
        MenuEntry("Tenants", "admin:tenants_tenant_changelist", "domain", "customers organisations suspend"),
        MenuEntry("Provision", "admin:provision", "upload_file", "yaml apply"),
        *_list_shared("admin", "Connections"),
        MenuEntry("Addresses and Folders", "admin:connections_allowance_changelist", "lan", "allowances"),
    ]
    manage = [
        MenuEntry("Users", "admin:auth_user_changelist", "person", "accounts people passwords"),
        *_list_shared("admin", "Members"),
        MenuEntry("Workflow Types", "admin:permissions_workflowtype_changelist", "category", "permissions"),
        *_list_shared("admin", "Alert channels", "Audit trail"),
    ]
    tokens = MenuEntry("Site tokens", "admin:permissions_token_changelist", "key", TOKEN_KEYWORDS)
    records = [
        MenuEntry("Workflows", "admin:workflows_workflow_changelist", "account_tree", "data transforms"),
        MenuEntry("Runs", "admin:runs_run_changelist", "play_circle"),
        MenuEntry("Nodes", "admin:nodes_node_changelist", "schema", "steps attempts"),
        MenuEntry("Locks", "admin:locks_lock_changelist", "lock"),
        MenuEntry("Leftover slots", "admin:leftover_slots", "database", "replication cdc wal"),
    ]
    return [
        MenuGroup("", [replace(fleet, covers=("causes/",)), *ACCOUNT]),
        MenuGroup("Investigate", investigate),
        MenuGroup("Operate", _list_shared("admin", "Running tasks", "Locks", "Schedules", "Agents")),
        MenuGroup("Set up", set_up),
        MenuGroup("Manage", manage, is_folded=True),
        MenuGroup("Automate", [tokens, API_REFERENCE], is_folded=True),
        MenuGroup("Records", records, is_folded=True),
    ]
