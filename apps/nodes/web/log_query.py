"""Queries on a run's log, shared by the pages and the API."""

from typing import Any

from django.db.models import Q
from django.http import StreamingHttpResponse
from django.utils.http import content_disposition_header
from rest_framework import serializers

from apps.core.errors import Invalid
from apps.nodes.log_reader import LEVELS, find_lines, read_lines, stream_lines
from apps.nodes.metrics.search import read_number
from apps.nodes.models import LogLine, Node
from apps.permissions.models import Member
from apps.runs.models import Run
from apps.ui.api.base import read
from apps.ui.filters import MAX_NUMBER, MAX_TEXT_LENGTH

LOG_PAGE_SIZE = 300


def find_node(member: Member, run: Run, number: object) -> Node | None:
    if not (pk := read_number(str(number))):
        return None
    return Node.objects.restrict(member).filter(run=run, pk=pk).defer("trace", "outputs").first()


class LogQuerySerializer(serializers.Serializer[None]):
    after = serializers.IntegerField(min_value=0, max_value=MAX_NUMBER, required=False)
    before = serializers.IntegerField(min_value=0, max_value=MAX_NUMBER, required=False)
    node = serializers.IntegerField(min_value=0, max_value=MAX_NUMBER, required=False)
    level = serializers.ChoiceField(list(LEVELS), default="", allow_blank=True)
    q = serializers.CharField(max_length=MAX_TEXT_LENGTH, default="", allow_blank=True)


class LogQuery:
    """The lines of a run's log that a query string selects."""

    def __init__(self, member: Member, run: Run, query: Any) -> None:
        options = read(LogQuerySerializer, query)
        self.member, self.run, self.is_tail = member, run, "after" in options
        self.node = find_node(member, run, options.get("node"))
        if "node" in options and self.node is None:
            raise Invalid(f"This run has no node {options['node']}.")
        self.lines = find_lines(member, run, node=self.node, level=options["level"], text=options["q"])
        for name, lookup in ("after", "pk__gt"), ("before", "pk__lt"):
            if name in options:
                self.lines = self.lines.filter(Q((lookup, options[name])))

    def read_page(self) -> dict[str, Any]:
        """Return the lines that follow `after`, or else the last lines. Tailing continues from `cursor`."""
        newest = (
            LogLine.objects.filter(run=self.run).order_by("-pk").values_list("pk", flat=True).first() or 0
        )
        ordered = self.lines.filter(pk__lte=newest).order_by("pk" if self.is_tail else "-pk")
        found = read_lines(self.member, ordered, LOG_PAGE_SIZE + 1, self.member.tenant.zone)
        has_more, lines = len(found) > LOG_PAGE_SIZE, found[:LOG_PAGE_SIZE]
        return {
            "run": self.run,
            "node": self.node,
            "lines": lines if self.is_tail else lines[::-1],
            "has_more": has_more,
            "cursor": lines[-1].id if self.is_tail and has_more else newest,
        }

    def download(self) -> StreamingHttpResponse:
        name = content_disposition_header(True, f"{self.run.workflow_name}-{self.run.pk}.log")
        text = stream_lines(self.member, self.lines, self.member.tenant.zone)
        return StreamingHttpResponse(text, "text/plain; charset=utf-8", headers={"Content-Disposition": name})
