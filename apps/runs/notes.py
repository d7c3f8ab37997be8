from django.db import transaction

from apps.core.errors import Invalid
from apps.permissions import audit
from apps.permissions.actions import Action
from apps.permissions.models import Member
from apps.runs.models import MAX_NOTE_LENGTH, Run


@transaction.atomic
def set_note(member: Member, run: Run, text: str) -> Run:
    """Save a run's note, which needs the permission to run. Empty text removes the note."""
    member.require(Action.RUN, run)
    text = text.replace("\r\n", "\n").strip()
    if len(text) > MAX_NOTE_LENGTH:
        raise Invalid(f"A note holds {MAX_NOTE_LENGTH} characters at most, and this one has {len(text):,}.")
    if "\0" in text:
        raise Invalid("A note cannot hold the NUL character.")
    row = Run.objects.filter(pk=run.pk)
    before = row.select_for_update(no_key=True).values("note").first()
    row.update(note=text)
    audit.record(member, "run.note", run, **audit.compare(before, {"note": text}))
    run.note = text
    return run
