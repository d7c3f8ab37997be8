from textwrap import dedent

import pytest
from django.core.exceptions import PermissionDenied

from apps.connections.models import Connection
from apps.workflows.services import apply_workflow
from apps.workflows.validation import InvalidDefinition
from tests.support.cast import LOAD_PRICES, reload

SOURCE = dedent(LOAD_PRICES).lstrip()


def test_only_a_change_makes_a_version(prices, editor):
    same = apply_workflow(member=editor, source=SOURCE)
    changed = apply_workflow(member=editor, source=SOURCE.replace("replace", "append"))

    assert (same.change, changed.change) == ("unchanged", "updated")
    assert list(prices.versions.values_list("number", "created_by")) == [(2, "editor"), (1, "Command line")]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("inbox", "inbx", "Line 5: There is no connection `inbx` that you may use. Did you mean `inbox`?"),
        ("steps:", "type: Lake\nsteps:", "Line 2: There is no workflow type `Lake`. Did you mean `lake`?"),
    ],
)
def test_a_bad_definition_leaves_the_saved_one(prices, editor, old, new, message):
    with pytest.raises(InvalidDefinition) as raised:
        apply_workflow(member=editor, source=SOURCE.replace(old, new))

    assert str(raised.value) == message
    assert reload(prices).version.number == 1


def test_a_limited_connection_is_for_its_roles(prices, editor):
    Connection.objects.filter(name="inbox").update(is_limited=True)
    with pytest.raises(InvalidDefinition, match="no connection `inbox`"):
        apply_workflow(member=editor, source=SOURCE)

    Connection.objects.get(name="inbox").roles.add(editor.role)

    assert apply_workflow(member=editor, source=SOURCE).change == "unchanged"


def test_a_workflow_cannot_be_taken_over_by_giving_it_another_type(prices, editor):
    editor.role.grants.filter(type="lake", action="edit").delete()

    with pytest.raises(PermissionDenied):
        apply_workflow(member=editor, source=SOURCE + "type: export\n")
