"""Start a workflow from an HTTP call, and pass the call's body to its steps."""

import hashlib
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import IO
from uuid import uuid4

from django.core.files import File
from django.core.files.storage import default_storage

from apps.core.db.locks import (
    database_now,
    lock_tenant,
    retry_on_deadlock,
)
from apps.core.errors import Invalid, Refused
from apps.engine.compression import GunzipReader
from apps.engine.definition.copy import CopySpec
from apps.engine.definition.schedule import REQUEST, ListenerSpec
from apps.engine.errors import StepError
from apps.execution.actions.idempotency import is_repeat, start_once
from apps.execution.actions.start import MAX_ACTIVE_RUNS, check_parameters, reload_for, start_run
from apps.permissions.actions import Action
from apps.permissions.models import Member
from apps.runs.models import Run, Trigger
from apps.storage.services import keep, storing
from apps.workflows.models import Workflow
from apps.workflows.webhook_bodies import FORMATS, explain_bad_source, list_body_formats

MEGABYTE = 2**20


class TooLarge(Refused):
    pass


class TooOften(Refused):
    """The same call may work a minute later."""


@dataclass(frozen=True)
class Body:
    stream: IO[bytes]
    length: int | None = None  # as announced, which a chunked body is not
    media_type: str = ""
    encoding: str = ""


def accept_call(
    *,
    member: Member,
    workflow: Workflow,
    parameters: Mapping[str, object],
    body: Body,
    key: str | None = None,
) -> Run:
    """Queue a run. Whatever can be refused without the body is refused before it is read."""
    workflow = reload_for(member, Action.RUN, workflow)
    if (listener := workflow.definition.listener) is None:
        raise Refused(f"{workflow} has no listener. Add `listener: true` to its definition.")
    check_parameters(workflow, parameters)
    if not is_repeat(member, workflow, key):
        _check_rate(workflow, listener, database_now())
    formats = list_body_formats(workflow.definition)
    if not formats and body.stream.read(3).strip() not in (b"", b"{}"):
        raise Invalid(
            f"No step of {workflow} reads the connection `{REQUEST}`, so this body would be lost. "
            "Send none; parameters go in the query."
        )
    payload = digest = ""

    @retry_on_deadlock
    def start() -> Run:
        with lock_tenant(member.tenant_id) as now:
            _check_rate(workflow, listener, now)
            if payload:
                keep(payload)
            return start_run(
                member=member,
                workflow=workflow,
                parameters=parameters,
                trigger=Trigger.LISTENER,
                payload=payload or None,
                body_digest=digest,
                follows_id=_find_call_ahead(workflow),
            )

    with ExitStack() as stack:
        if formats:
            _check_type(body, formats)
            payload = f"payloads/{workflow.tenant_id}/{uuid4().hex}"
            digest = stack.enter_context(_store_body(body, listener, payload))
        return start_once(
            member=member, workflow=workflow, key=key, request=[parameters, digest], start=start
        )


def _find_call_ahead(workflow: Workflow) -> int | None:
    """Return the run to wait for. Bodies that overwrite rows load in order, so that the newest wins."""
    copies = workflow.definition.copies.values()
    if not list_body_formats(workflow.definition) or all(copy.target.mode == "append" for copy in copies):
        return None
    return workflow.runs.active().filter(trigger=Trigger.LISTENER).values_list("pk", flat=True).first()


def _check_rate(workflow: Workflow, listener: ListenerSpec, now: datetime) -> None:
    limit = listener.max_calls_per_minute
    calls = workflow.runs.filter(trigger=Trigger.LISTENER).order_by("-id").values_list("queued_at", flat=True)
    if any(time > now - timedelta(minutes=1) for time in calls[limit - 1 : limit]):
        raise TooOften(f"The listener of {workflow} takes {limit:,} calls a minute. Try again shortly.")
    if workflow.runs.active().count() >= MAX_ACTIVE_RUNS:
        raise TooOften(f"{workflow} has {MAX_ACTIVE_RUNS:,} unfinished runs. Try again when some have ended.")


def _check_type(body: Body, formats: set[str]) -> None:
    if body.media_type.startswith("multipart/"):
        raise Invalid("Send the file itself as the body, not a form. With curl, use --data-binary @FILE.")
    if wrong := sorted(formats - FORMATS.get(body.media_type, formats)):
        raise Invalid(f"The body is {body.media_type}, but the workflow reads it as {wrong[0]}. Send that.")


def unpack(body: Body, limit: int, too_large: TooLarge) -> Iterator[bytes]:
    """Yield the body in chunks. `limit` is in bytes, and applies before and after decompression."""
    if body.encoding not in ("", "identity", "gzip", "x-gzip"):
        raise Invalid("Send the body plain, or with `Content-Encoding: gzip`.")

    def check_size(size: int) -> None:
        if size > limit:
            raise too_large

    check_size(body.length or 0)
    is_gzipped, size = body.encoding.endswith("gzip"), 0
    stream = GunzipReader(body.stream, check_size) if is_gzipped else body.stream
    while True:
        try:
            chunk = stream.read(MEGABYTE)
        except OSError:
            cause = "is not complete gzip data" if is_gzipped else "did not arrive whole"
            raise Invalid(f"The body {cause}. Send it again.") from None
        if not chunk:
            break
        check_size(size := size + len(chunk))
        yield chunk
    if not is_gzipped and size < (body.length or 0):
        raise Invalid("The body did not arrive whole. Send it again.")


@contextmanager
def _store_body(body: Body, listener: ListenerSpec, name: str) -> Iterator[str]:
    """Store the decompressed body and yield its digest. The body is deleted unless a run keeps it."""
    digest = hashlib.sha256()
    limit = listener.max_megabytes * MEGABYTE
    too_large = TooLarge(
        f"This listener takes {listener.max_megabytes:,} MB at most. Send the rows in several calls, "
        "or raise its `max_megabytes`."
    )
    with tempfile.TemporaryFile() as spool:
        for chunk in unpack(body, limit, too_large):
            spool.write(chunk)
            digest.update(chunk)
        if not spool.tell():
            raise Invalid("The body is empty. Send the rows to load; with curl, use --data-binary @FILE.")
        spool.seek(0)
        with storing(name, File(spool)):
            yield digest.hexdigest()


def find_body(run: Run) -> str:
    """Return the stored file of the call that started the run, or the run whose rows it loads again."""
    while run.reloads and (earlier := Run.objects.filter(nodes=run.reloads).first()):
        run = earlier
    return run.payload.name or ""


def check_body(run: Run, copy: CopySpec) -> None:
    """Raise StepError unless the copy can read the body of the call that started the run."""
    if reason := explain_bad_source(copy):
        raise StepError("bad_body_name", reason)
    if not (body := find_body(run)) and not run.reloads:
        raise StepError(
            "no_body", "This step reads the body of a call. Start the workflow through its listener."
        )
    if not (body and default_storage.exists(body)):
        raise StepError(
            "body_gone", "The body of this call is no longer in the site's storage. Send it again."
        )
