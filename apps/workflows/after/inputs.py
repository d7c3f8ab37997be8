"""Keeps a workflow's inputs in sync with its `after`."""

from apps.core.db.locks import database_now
from apps.engine.definition.after import AfterSpec
from apps.workflows.models import Input, Schedule, Workflow


def list_input_names(spec: AfterSpec) -> list[tuple[str, str]]:
    """Return the connection and the name of each input. A workflow has no connection."""
    return [*(("", name) for name in spec.workflows), *((one.connection, one.table) for one in spec.tables)]


def sync_inputs(schedule: Schedule, spec: AfterSpec) -> None:
    """Add and remove inputs. Those that stay keep what has arrived. The caller has locked the schedule."""
    tenant_id, now = schedule.workflow.tenant_id, database_now()
    stored = {(one.connection, one.name): one for one in schedule.inputs.all()}
    added = [key for key in list_input_names(spec) if not stored.pop(key, None)]
    for connection, name in added:
        former = [] if connection else _list_former_names(tenant_id, name)
        if renamed := next((stored.pop(("", one)) for one in former if ("", one) in stored), None):
            renamed.name = name
            renamed.save(update_fields=["name"])
        else:
            schedule.inputs.create(tenant_id=tenant_id, connection=connection, name=name, created_at=now)
    Input.objects.filter(pk__in=[one.pk for one in stored.values()]).delete()
    # The inputs that remain may all have arrived, and a worker has to identify the new tables.
    schedule.check_at = now
    schedule.save(update_fields=["check_at"])


def _list_former_names(tenant_id: int, name: str) -> list[str]:
    workflows = Workflow.objects.filter(tenant=tenant_id, name=name)
    return workflows.values_list("former_names", flat=True).first() or []
