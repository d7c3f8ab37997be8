"""Runs a command step."""

from collections.abc import Iterator

from apps.engine.definition.programs import CommandSpec
from apps.engine.job import Job, Result
from apps.engine.programs.catalog import Command, check_program, format_value
from apps.engine.steps.program import find_tables, run_program

__all__ = ["find_tables", "run"]


def run(spec: CommandSpec, job: Job) -> Result:
    check_program(spec, job.programs, filled=True)
    command = job.programs.commands[spec.name]
    run_program([*command.run, *_format_arguments(spec, command)], spec, command, job)
    job.monitor.log(f"{spec.name} succeeded.")
    return Result()


def _format_arguments(spec: CommandSpec, command: Command) -> Iterator[str]:
    """Yield the arguments in the site's order, so that a tenant cannot change what a position means."""
    for name, argument in command.arguments.items():
        given, option = spec.arguments.get(name), argument.option
        for value in map(
            format_value, [] if given is None else given if isinstance(given, list) else [given]
        ):
            if not option:
                yield value
            elif argument.type == "flag":
                yield from [option] * (value.lower() == "true")
            else:
                yield from [option + value] if option.endswith("=") else [option, value]
