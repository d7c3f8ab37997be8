import pytest
from django.apps import apps
from django.core.exceptions import ImproperlyConfigured, PermissionDenied

from apps.core.errors import Refused
from apps.execution.actions.start import start_run
from apps.permissions.members import find_member, remove_member, set_member
from apps.permissions.models import AuditEvent, Grant
from apps.permissions.restrict import RestrictedQuerySet
from apps.permissions.roles import add_workflow_type
from apps.runs.models import Run
from apps.workflows.models import Workflow
from tests.support.cast import LOAD_PRICES, apply, reload
from tests.support.running import start

OWNED = [model for model in apps.get_models() if hasattr(model, "ownership")]


def test_an_outsider_gets_none_of_a_tenants_rows(prices, outsider):
    start(prices)

    for model in OWNED:
        ours = model.objects.filter(**{model.ownership.tenant: prices.tenant})
        assert not ours.restrict(outsider, "view").exists(), model
    assert Run.objects.count() == 1


def test_a_model_without_ownership_cannot_be_restricted(viewer):
    with pytest.raises(ImproperlyConfigured):
        RestrictedQuerySet(Grant).restrict(viewer, "view")


@pytest.mark.parametrize(
    ("who", "actions"),
    [
        ("viewer", "view"),
        ("operator", "view view_objects run stop"),
        ("editor", "view view_objects run stop reset edit"),
        ("tenant_admin", "view view_objects run stop reset edit delete"),
    ],
)
def test_built_in_roles(request, prices, who, actions):
    member = request.getfixturevalue(who)
    every = ["view", "view_objects", "run", "stop", "reset", "edit", "delete"]

    assert [one for one in every if Workflow.objects.restrict(member, one).exists()] == actions.split()
    assert [one for one in every if member.may(one, "lake")] == actions.split()


def test_without_view_on_a_type_no_other_grant_counts(prices, operator):
    start(prices)
    operator.role.grants.filter(type="lake", action="view").delete()

    assert not Run.objects.restrict(operator, "view").exists()
    with pytest.raises(PermissionDenied):
        start_run(member=operator, workflow=prices)


def test_a_run_keeps_the_type_that_it_started_with(acme, prices, viewer):
    run = start(prices)
    viewer.role.grants.filter(type="lake").delete()

    apply(acme, LOAD_PRICES + "    type: warehouse\n")

    assert list(Workflow.objects.restrict(viewer)) == [prices]
    assert run not in Run.objects.restrict(viewer)


def test_a_role_can_be_limited_to_its_own_runs(prices, operator):
    start(prices)
    own = start_run(member=operator, workflow=prices)
    operator.role.own_runs_only = True

    assert list(Run.objects.restrict(operator)) == [own]


def test_built_in_roles_get_their_grants_on_a_new_type(operator):
    add_workflow_type(name="finance")

    assert operator.may("run", "finance")
    assert not operator.may("edit", "finance")


def test_a_site_admin_is_admin_of_every_tenant(acme, site_admin, outsider):
    assert find_member(site_admin, acme).is_admin
    assert find_member(outsider.user, acme) is None


def test_only_admins_change_members_and_it_is_audited(tenant_admin, editor, viewer):
    with pytest.raises(PermissionDenied):
        set_member(member=editor, user=editor.user, role="admin")

    set_member(member=tenant_admin, user=viewer.user, role="operator")

    assert reload(viewer).role.name == "operator"
    assert str(AuditEvent.objects.first()) == "tenant-admin: member.change viewer"


def test_the_last_admin_cannot_leave(tenant_admin):
    with pytest.raises(Refused, match="only admin"):
        remove_member(member=tenant_admin, user=tenant_admin.user)
