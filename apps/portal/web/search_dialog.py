"""The results that the Ctrl-K dialog shows."""

from typing import Any

from django.http import HttpResponse
from django.shortcuts import render
from django.urls import reverse
from django.views.decorators.http import require_safe

from apps.core.errors import Invalid
from apps.permissions.members import find_tenants
from apps.portal.web.search import Search

# Each kind's heading and icon, and its list in a tenant's site and in the console.
KINDS = {
    "page": ("Pages", "", "", ""),
    "tenant": ("Tenants", "domain", "", "admin:tenants_tenant_changelist"),
    "workflow": ("Workflows", "account_tree", "tenant:workflows", "admin:workflows_workflow_changelist"),
    "run": ("Runs", "history", "tenant:runs", "admin:runs"),
    "table": ("Tables", "table", "tenant:tables", ""),
    "connection": (
        *("Connections", "database"),
        *("tenant:connections_connection_changelist", "admin:connections_connection_changelist"),
    ),
}


@require_safe
def show_results(request: Any) -> HttpResponse:
    member = getattr(request, "member", None)
    try:
        search = Search(member, request.GET.get("q", ""), is_site_admin=request.user.is_superuser)
    except Invalid as problem:
        return render(request, "portal/search_results.html", {"problem": problem})
    sections = []
    for section in search.find(
        menu=request.admin_site.make_menu(request), tenants=find_tenants(request.user)
    ):
        heading, icon, tenant_list, site_list = KINDS[section.kind]
        name = tenant_list if member else site_list
        query = {"q": search.text, **({"all_scopes": "1"} if section.kind == "run" else {})}
        more_url = section.has_more and name and reverse(name, query=query)
        sections.append({"found": section, "heading": heading, "icon": icon, "more_url": more_url})
    context = {"sections": sections, "text": search.text, "names_tenants": member is None}
    return render(request, "portal/search_results.html", context)
