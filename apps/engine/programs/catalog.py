"""The tasks and commands that the site installed, and the arguments that tenants may give them."""

import re
import tomllib
from importlib.metadata import entry_points
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field, JsonValue, StringConstraints, ValidationError, model_validator

from apps.engine.definition.base import Name, Spec, Text
from apps.engine.definition.programs import CommandSpec, ProgramSpec, TaskSpec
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


WAIT = Task(function="apps.engine.programs.builtin:wait", arguments={"seconds": Argument(required=True)})


class Programs(Spec):
    tasks: dict[Name, Task] = {"wait": WAIT}
    commands: dict[Name, Command] = {}

    def offer_to(self, tenant: str) -> "Programs":
        def allows(program: Program) -> bool:
            return program.tenants is None or tenant in program.tenants

        return Programs(
            tasks={name: task for name, task in self.tasks.items() if allows(task)},
            commands={name: command for name, command in self.commands.items() if allows(command)},
        )

    def find(self, spec: ProgramSpec) -> Task | Command:
        kind, known = ("task", self.tasks) if isinstance(spec, TaskSpec) else ("command", self.commands)
        if spec.name not in known:
            others = f"Choose from: {', '.join(sorted(known))}. " if known else ""
            message = f"There is no {kind} named {spec.name}. {others}A site admin can install more."
            raise StepError("unknown_program", message)
        return known[spec.name]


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
    return Programs(tasks=Programs().tasks | packaged | site.tasks, commands=site.commands)


def check_program(spec: ProgramSpec, programs: Programs, *, filled: bool = False) -> None:
    """Raise StepError unless the site allows this use. Until `filled`, a value with a placeholder passes."""
    allowed = programs.find(spec).arguments
    if spec.writes and not spec.connection:
        raise StepError("bad_argument", "`writes` needs the `connection` that those tables are in.")
    if allowed is None:
        return
    if unknown := sorted(spec.arguments.keys() - allowed.keys()):
        message = f"{spec.name} has no argument `{unknown[0]}`. It takes: {', '.join(allowed) or 'none'}."
        raise StepError("bad_argument", message)
    for name, argument in allowed.items():
        value = spec.arguments.get(name)
        if value is None or value == []:
            problem = "is required" if argument.required else ""
        else:
            problem = _find_problem(argument, value, isinstance(spec, CommandSpec), filled)
        if problem:
            raise StepError("bad_argument", f"The argument `{name}` of {spec.name} {problem}.")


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
