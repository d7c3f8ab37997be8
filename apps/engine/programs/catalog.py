"""The tasks, commands, dbt projects and taps that the site installed, and what tenants may give them."""

import re
import tomllib
from collections.abc import Mapping
from importlib.metadata import entry_points
from pathlib import Path
from typing import Annotated, Literal, Self, TypeVar

from pydantic import Field, JsonValue, StringConstraints, ValidationError, model_validator

from apps.engine.definition.base import Name, Spec, Text
from apps.engine.definition.programs import MARKER_TASK, CommandSpec, ProgramSpec, TaskSpec
from apps.engine.errors import StepError

ENTRY_POINTS = "towpath.tasks"
MAX_VALUE_LENGTH = 4096
# One word, so that by default a value can be no path, no response file (@name) and no setting (a=b).
PLAIN_WORD = r"\w[\w.:+-]*"


class Argument(Spec):
    """A value that tenants may give. For a task, only `required`, `choices` and `pattern` count."""

    option: Text | None = None
    """Put before the value, such as --select, or joined to it if it ends with =."""
    type: Literal["text", "flag"] = "text"
    required: bool = False
    many: bool = False
    choices: tuple[str, ...] = ()
    pattern: re.Pattern[str] | None = None

    @model_validator(mode="after")
    def _flag_has_option(self) -> Self:
        if self.type == "flag" and not self.option:
            raise ValueError("A flag needs an `option`.")
        return self

    def find_problem(self, value: str, default_pattern: str) -> str:
        if self.choices:
            return "" if value in self.choices else f"must be one of: {', '.join(self.choices)}"
        pattern = self.pattern.pattern if self.pattern else default_pattern
        if len(value) > MAX_VALUE_LENGTH or "\0" in value or not re.fullmatch(pattern, value):
            return f"must match {pattern}, in at most {MAX_VALUE_LENGTH:,} characters"
        return ""


class Program(Spec):
    tenants: tuple[str, ...] | None = None
    """The slugs of those who may use it. Without it, all may."""
    folder: Path | None = None
    """Where it runs. Without it, in an empty folder that is then deleted."""
    environment: dict[str, str] = Field({}, repr=False)
    secrets: dict[str, str] = Field({}, repr=False)
    """More of the environment, masked wherever the program prints it."""


class Task(Program):
    function: Annotated[str, StringConstraints(pattern=r"^[\w.]+:[\w.]+$")]
    arguments: dict[str, Argument] | None = None
    """Without it, the function's own signature decides."""


class Command(Program):
    run: tuple[Text, ...] = Field(min_length=1)
    arguments: dict[str, Argument] = {}


class DbtProject(Program):
    folder: Path
    """Where its dbt_project.yml is. Nothing is written there."""
    program: Text = "dbt"
    profiles: Path | None = None
    """The folder of a profiles.yml to use. Without it, Towpath writes one from the step's connection."""
    target: Name | None = None
    """The target's name in the profile."""
    vars: dict[str, Argument] | None = None
    """Without it, tenants may give any, or none if the project has its own profile."""

    @model_validator(mode="after")
    def _has_absolute_folders(self) -> Self:
        if not all(path.is_absolute() for path in (self.folder, self.profiles) if path):
            raise ValueError("`folder` and `profiles` must start with a slash.")
        return self


class Setting(Spec):
    """A key of a tap's config that tenants may give."""

    type: Literal["any", "host", "url", "path"] = "any"
    """An address or a path is checked as a connection's own would be."""
    required: bool = False
    secret: bool = True
    """Whether its value is masked in logs."""
    choices: tuple[str, ...] = ()
    pattern: re.Pattern[str] | None = None


class Tap(Program):
    """A Singer tap."""

    run: tuple[Text, ...] = Field(min_length=1)
    settings: dict[str, Setting] = {}
    """What tenants may put in its config. The name * stands for every other key."""
    config: dict[str, JsonValue] = Field({}, repr=False)
    """What the site puts in its config. Tenants cannot change it."""
    catalog_option: Literal["--catalog", "--properties", ""] = "--catalog"
    """Empty for a tap that has no discovery."""
    renews: tuple[str, ...] = ()
    """The keys under which it saves new tokens in its config file. They are kept for its next run."""


P = TypeVar("P", bound=Program)
WAIT = Task(function="apps.engine.programs.builtin:wait", arguments={"seconds": Argument(required=True)})


class Programs(Spec):
    tasks: dict[Name, Task] = {"wait": WAIT}
    commands: dict[Name, Command] = {}
    dbt: dict[Name, DbtProject] = {}
    taps: dict[Name, Tap] = {}

    def offer_to(self, tenant: str) -> "Programs":
        def allows(program: Program) -> bool:
            return program.tenants is None or tenant in program.tenants

        return Programs(
            tasks={name: task for name, task in self.tasks.items() if allows(task)},
            commands={name: command for name, command in self.commands.items() if allows(command)},
            dbt={name: project for name, project in self.dbt.items() if allows(project)},
            taps={name: tap for name, tap in self.taps.items() if allows(tap)},
        )

    def find(self, spec: ProgramSpec) -> Task | Command:
        if isinstance(spec, TaskSpec):
            if spec.name == MARKER_TASK:
                raise StepError(
                    "unknown_program",
                    f"This `{MARKER_TASK}` step marks what the import from LabKey could not convert. "
                    "Do what its `to_mend` says, and then delete the step.",
                )
            return _find("task", spec.name, self.tasks)
        return _find("command", spec.name, self.commands)

    def find_project(self, name: str) -> DbtProject:
        return _find("dbt project", name, self.dbt)

    def find_tap(self, name: str) -> Tap:
        return _find("tap", name, self.taps)


def _find(kind: str, name: str, known: Mapping[str, P]) -> P:
    if name not in known:
        others = f"Choose from: {', '.join(sorted(known))}. " if known else ""
        message = f"There is no {kind} named {name}. {others}A site admin can install more."
        raise StepError("unknown_program", message)
    return known[name]


def load_programs(path: Path) -> Programs:
    """Load the tasks of installed packages, and the site's file if it exists. Raises ValueError."""
    try:
        site = Programs.model_validate(tomllib.loads(path.read_text("utf-8-sig")) if path.exists() else {})
    except ValidationError as error:
        # Pydantic's own message quotes the values, which may be the site's secrets.
        problem = error.errors()[0]
        raise ValueError(f"{path}: {'.'.join(map(str, problem['loc']))}: {problem['msg']}") from None
    except (OSError, ValueError) as error:
        raise ValueError(f"{path} cannot be read: {error}") from None
    packaged = {
        point.name: Task(function=f"{point.module}:{point.attr}")
        for point in entry_points(group=ENTRY_POINTS)
    }
    return site.model_copy(update={"tasks": Programs().tasks | packaged | site.tasks})


def check_program(spec: ProgramSpec, programs: Programs, *, filled: bool = False) -> None:
    """Raise StepError unless the site allows this use. Until `filled`, a value with a placeholder passes."""
    allowed = programs.find(spec).arguments
    if spec.writes and not spec.connection:
        raise StepError("bad_argument", "`writes` needs the `connection` that those tables are in.")
    if allowed is not None:
        for_command = isinstance(spec, CommandSpec)
        check_arguments(spec.name, spec.arguments, allowed, for_command=for_command, filled=filled)


def check_arguments(
    program: str,
    given: Mapping[str, JsonValue],
    allowed: Mapping[str, Argument],
    *,
    for_command: bool,
    filled: bool,
) -> None:
    if unknown := sorted(given.keys() - allowed.keys()):
        message = f"{program} has no argument `{unknown[0]}`. It takes: {', '.join(allowed) or 'none'}."
        raise StepError("bad_argument", message)
    for name, argument in allowed.items():
        value = given.get(name)
        if value is None or value == []:
            problem = "is required" if argument.required else ""
        else:
            problem = _find_problem(argument, value, for_command, filled)
        if problem:
            raise StepError("bad_argument", f"The argument `{name}` of {program} {problem}.")


def _find_problem(argument: Argument, value: JsonValue, for_command: bool, filled: bool) -> str:
    if for_command and (isinstance(value, dict) or (isinstance(value, list) and not argument.many)):
        return "takes one value"
    for item in value if isinstance(value, list) else [value]:
        text = format_value(item)
        if not filled and "{{" in text:
            continue
        if argument.type == "flag":
            problem = "" if text.lower() in ("true", "false") else "must be true or false"
        elif for_command and text.startswith("-") and text not in argument.choices:
            problem = "must not start with -, which would make it an option"
        else:
            problem = argument.find_problem(text, PLAIN_WORD if for_command else "(?s).*")
        if problem:
            return problem
    return ""


def format_value(value: JsonValue) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)
