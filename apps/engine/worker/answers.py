"""What each handler returns. The portal checks every answer against these, and drops unknown keys."""

from typing import Annotated, Literal

from pydantic import StringConstraints
from typing_extensions import TypedDict

from apps.engine.limits import Count, Label

SlotName = Annotated[str, StringConstraints(pattern=r"^towpath_[0-9a-f]{20}$")]


class LogRequirement(TypedDict):
    problem: str
    sql: str
    advice: str


class ComparedTable(TypedDict):
    table: str
    reason: str


class LogReadiness(TypedDict):
    can_follow: bool
    requirements: list[LogRequirement]
    sql: str
    compared: list[ComparedTable]


class Description(TypedDict):
    answer: str
    log: LogReadiness | None


class Sources(TypedDict):
    kind: Literal["table", "path", "stream"] | None
    names: list[str]
    count: Count


class Schemas(TypedDict):
    own: str
    tables: dict[str, list[str]]


class PreviewColumn(TypedDict):
    name: str
    kind: str
    type: str


class PreviewReject(TypedDict):
    line: int | None
    reason: str


class PreviewProblem(TypedDict):
    code: str
    message: str
    options: list[str]
    is_transient: bool


class PreviewObject(TypedDict):
    name: str
    keys: list[str]


class PreviewArray(TypedDict):
    name: str
    has_objects: bool
    columns: list[PreviewColumn]
    rows: list[list[str | None]]
    problem: str


class PagingSuggestion(TypedDict):
    records: str | None
    paging: dict[
        Literal[
            "next",
            "cursor",
            "cursor_parameter",
            "page_parameter",
            "first_page",
            "offset_parameter",
            "one_page",
        ],
        str | bool | int,
    ]
    note: str
    is_checked: bool


class Preview(TypedDict):
    columns: list[PreviewColumn]
    rows: list[list[str | None]]
    keys: list[list[str]]
    refers_to: list[str]
    rejects: list[PreviewReject]
    row_count: Count | None
    rejected: Count
    problem: PreviewProblem | None
    settled: dict[str, str]
    objects: list[PreviewObject]
    arrays: list[PreviewArray]


class UndoneTable(TypedDict):
    table: str
    inserted: Count
    updated: Count
    deleted: Count


class UndoPreview(TypedDict):
    refusal: str
    tables: list[UndoneTable]


class TableIdentity(TypedDict):
    """The fields of a `Table`."""

    key: Label
    label: Label
    identity: Label
    name: Label


class CursorScale(TypedDict):
    scale: Literal["time", "number", "row version"]
    is_zoned: bool


class Watermark(TypedDict):
    stream: Label
    target: Label
    column: Label
    value: Label | None
