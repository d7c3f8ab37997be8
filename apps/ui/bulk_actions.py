"""Bulk actions on a grid's selected rows."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from django.contrib import messages
from django.db.models import QuerySet
from django.http import HttpResponse, HttpResponseRedirect
from django.urls import reverse
from drf_spectacular.utils import inline_serializer
from rest_framework import serializers
from rest_framework.response import Response

from apps.core.bulk import MISSING, Outcome, act_on_each
from apps.core.errors import Invalid
from apps.ui.dialogs import Dialog

MAX_SELECTED = 300  # Their ids must fit in a URL.


@dataclass(frozen=True)
class SelectionAction:
    """A button that a grid shows while rows are chosen."""

    label: str
    icon: str
    url: str


def present_outcomes(outcomes: Sequence[Outcome], key: str) -> Response:
    return Response({"results": [one.describe(key) for one in outcomes]})


def describe_outcomes(name: str, **key: Any) -> Any:
    """Return the OpenAPI schema of the response from `present_outcomes`."""
    fields = {**key, "done": serializers.BooleanField(), "refusal": serializers.CharField()}
    return inline_serializer(
        f"{name}Outcomes", {"results": inline_serializer(f"{name}Outcome", fields, many=True)}
    )


def read_ids(text: str) -> list[int]:
    parts = text.split(",")
    if len(parts) > MAX_SELECTED:
        raise Invalid(f"Choose at most {MAX_SELECTED} rows at a time.")
    if not all(part.isdecimal() and len(part) <= 18 for part in parts):
        raise Invalid("No rows are chosen. Go back to the list and tick some.")
    return list(dict.fromkeys(map(int, parts)))


class SelectionDialog(Dialog):
    """Lists what would happen to each row. Its form names only the rows that it said it would change."""

    template_name = "ui/selection.html"
    noun: str
    done: str  # the verb in the past tense
    explanation: str
    list_page: tuple[str, str]  # its title and the name of its URL

    def get_queryset(self) -> QuerySet[Any]:
        raise NotImplementedError

    def explain_refusal(self, record: Any) -> str:
        raise NotImplementedError

    def act_on(self, record: Any) -> object:
        raise NotImplementedError

    def fingerprint_row(self, record: Any) -> str:
        return ""

    def find_confirmation(self, record: Any) -> str:
        """Return the row's fingerprint from the confirmed page, for the service to check."""
        pairs = (pair.partition(":") for pair in self.confirmation.split(","))
        return next((seen for pk, _, seen in pairs if pk == str(record.pk)), "")

    def list_warnings(self, record: Any) -> Sequence[str]:
        return ()

    def name(self, record: Any) -> str:
        return str(record) if hasattr(self.request, "tenant") else f"{record.tenant}: {record}"

    def count(self, number: int) -> str:
        return f"{number} {self.noun}{'' if number == 1 else 's'}"

    def get_context(self) -> dict[str, Any]:
        ids = read_ids(self.request.GET.get("ids", ""))
        found = self.get_queryset().in_bulk(ids)
        rows, ready = [], {}
        for pk in ids:
            record = found.get(pk)
            seen = self.fingerprint_row(record) if record else ""
            refusal = self.explain_refusal(record) if record else MISSING
            warnings = () if refusal else self.list_warnings(record)
            rows.append((self.name(record) if record else f"#{pk}", refusal, warnings))
            if not refusal:
                ready[str(pk)] = seen
        return {
            "rows": rows,
            "ids": ",".join(ready),
            "confirmation": ",".join(map(":".join, ready.items())),
            "amount": self.count(len(ready)),
            "trail": [(self.list_page[0], reverse(self.list_page[1]))],
        }

    def act(self, form: Any) -> HttpResponse:
        ids = read_ids(self.request.POST.get("ids", ""))
        names = defaultdict(list)
        for one in act_on_each(ids, self.get_queryset().in_bulk(ids), self.act_on):
            names[one.refusal].append(self.name(one.record) if one.record else f"#{one.key}")
        if done := names.pop("", None):
            messages.success(self.request, f"{self.done} {self.count(len(done))}.")
        for refusal, refused in names.items():
            messages.error(self.request, f"{', '.join(refused)}: {refusal}")
        return HttpResponseRedirect(self.next_url or reverse(self.list_page[1]))
