"""Every run action's service checks the permission itself, whichever page, endpoint or command calls it."""

import pytest
from django.core.exceptions import PermissionDenied

from apps.execution.actions.registry import list_run_actions
from apps.permissions.actions import Action
from apps.permissions.members import command_line_member, set_member
from apps.permissions.roles import save_role
from apps.permissions.tokens import authenticate, create_token
from tests.support.pages import add_run


@pytest.mark.parametrize("action", list_run_actions(), ids=lambda action: action.name)
def test_a_service_denies_whoever_lacks_its_permission_on_the_run(
    action, prices, globex, tenant_admin, viewer
):
    def with_role(name, grants, **options):
        save_role(member=tenant_admin, name=name, grants=grants, **options)
        return set_member(member=tenant_admin, user=viewer.user, role=name)

    run = add_run(prices, "failed")
    other_actions = set(Action) - {action.permission}
    for member in (
        with_role("other-actions", {run.type_id: other_actions}),
        with_role("other-type", {run.type_id: [Action.VIEW], "export": Action}),
        with_role("own-runs", {run.type_id: Action}, own_runs_only=True),
        authenticate(create_token(member=tenant_admin, read_only=True)[1]),
        command_line_member(globex),
    ):
        with pytest.raises(PermissionDenied):
            action.service(member=member, run=run)
