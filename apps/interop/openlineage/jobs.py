"""The workflows that represent other tools' jobs."""

import hashlib
import re
from datetime import timedelta

from django.utils import timezone

from apps.engine.definition.base import NAME_PATTERN
from apps.workflows.models import EXTERNAL_TYPE, Workflow

MAX_NAME_LENGTH = 100
NEW_FOR = timedelta(days=1)


def find_workflow(tenant_id: int, job: str) -> Workflow:
    """Get or create the job's workflow. Skip any with a definition, whose history events must not add to."""
    name, attempt = job, 0
    while True:
        if len(name) <= MAX_NAME_LENGTH and re.fullmatch(NAME_PATTERN, name):
            workflow, _ = Workflow.objects.get_or_create(
                tenant_id=tenant_id,
                name=name,
                defaults={
                    "type_id": EXTERNAL_TYPE,
                    "source_module": "OpenLineage",
                    "description": "" if name == job else f"The job {job}",
                },
            )
            if workflow.is_external:
                return workflow
        attempt += 1
        stem = re.sub(r"[^A-Za-z0-9_.-]+", "-", job).strip(".-")[: MAX_NAME_LENGTH - 9] or "job"
        name = f"{stem}-{hashlib.sha256(f'{attempt} {job}'.encode()).hexdigest()[:8]}"


def delete_if_unused(workflow_id: int) -> None:
    """Delete a new, empty workflow that was created for a run which turned out to belong elsewhere."""
    Workflow.objects.filter(
        pk=workflow_id, version=None, runs=None, created_at__gt=timezone.now() - NEW_FOR
    ).delete()
