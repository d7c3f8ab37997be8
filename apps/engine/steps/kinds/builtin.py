"""The kinds of step that come with Towpath."""

from apps.engine.definition.alter import AlterSpec
from apps.engine.definition.check import CheckSpec
from apps.engine.definition.copy import CopySpec
from apps.engine.definition.dbt import DbtSpec
from apps.engine.definition.file import FileSpec
from apps.engine.definition.http import HttpSpec
from apps.engine.definition.kinds import Requirement, StepKind
from apps.engine.definition.programs import CommandSpec, TaskSpec
from apps.engine.definition.replicate import ReplicateSpec
from apps.engine.definition.reset import ResetSpec, WatermarkSpec
from apps.engine.definition.sql import SqlSpec
from apps.engine.definition.undo import UndoSpec

RUNS_SQL = Requirement(lambda kind: kind.sql, ability="sql")
RUNS_QUERIES = Requirement(lambda kind: "query" in kind.sources, "Name a database.", "query")
HOLDS_FILES = Requirement(lambda kind: kind.category == "files", "Name a connection that holds files.")
IS_WEB = Requirement(lambda kind: kind.address == "web", "Name an http or https connection.")

KINDS = (
    StepKind("copy", CopySpec, "apps.engine.steps.copy", icon="move_down"),
    StepKind("replicate", ReplicateSpec, "apps.engine.steps.copy", icon="sync_alt"),
    StepKind("sql", SqlSpec, "apps.engine.steps.sql", icon="database", requires=RUNS_SQL),
    StepKind("check", CheckSpec, "apps.engine.steps.check", icon="rule", requires=RUNS_QUERIES),
    StepKind("file", FileSpec, "apps.engine.steps.file", icon="draft", requires=HOLDS_FILES),
    StepKind("http", HttpSpec, "apps.engine.steps.http", icon="language", requires=IS_WEB, escapes_urls=True),
    StepKind("task", TaskSpec, "apps.engine.steps.task"),
    StepKind("command", CommandSpec, "apps.engine.steps.command"),
    StepKind("dbt", DbtSpec, "apps.engine.steps.dbt", icon="account_tree"),
    StepKind("reset", ResetSpec, "apps.engine.steps.reset", system=True),
    StepKind("watermark", WatermarkSpec, "apps.engine.steps.watermark", system=True),
    StepKind("alter", AlterSpec, "apps.engine.steps.alter", system=True),
    StepKind("undo", UndoSpec, "apps.engine.steps.undo", system=True),
)
