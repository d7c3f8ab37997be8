"""Runs a task step."""

import json
import sys
from pathlib import Path
from tempfile import TemporaryFile

from apps.engine import programs
from apps.engine.definition.programs import TaskSpec
from apps.engine.errors import StepError
from apps.engine.job import Job, Result
from apps.engine.outputs import MAX_OUTPUT_BYTES, limit_outputs, parse_json
from apps.engine.programs.catalog import check_program
from apps.engine.steps.program import find_tables, make_mask, run_program

__all__ = ["find_tables", "run"]

CALLER = str(Path(programs.__file__).with_name("caller.py"))
MAX_ANSWER_BYTES = 16 * MAX_OUTPUT_BYTES


def run(spec: TaskSpec, job: Job) -> Result:
    check_program(spec, job.programs, filled=True)
    task = job.programs.tasks[spec.name]
    with TemporaryFile(buffering=0) as exchange:
        exchange.write(json.dumps({"function": task.function, "arguments": spec.arguments}).encode())
        exchange.seek(0)
        descriptor = exchange.fileno()
        run_program([sys.executable, "-P", CALLER, str(descriptor)], spec, task, job, files=[descriptor])
        exchange.seek(0)
        text = exchange.read(MAX_ANSWER_BYTES)
    try:
        answer = parse_json(text or "{}", make_mask(task, job))
    except ValueError:
        job.monitor.warn(f"What {spec.name} returned is too large or too deeply nested to keep as outputs.")
        return Result()
    if "refused" in answer:
        raise StepError("bad_argument", f"The arguments do not fit {spec.name}: {answer['refused']}.")
    if "raised" in answer:
        # The exception's message may quote a row.
        raise StepError(
            "program_failed", f"{spec.name} raised {answer['raised']}. The log has the traceback."
        )
    value = answer.get("value")
    outputs = value if isinstance(value, dict) else {} if value is None else {"result": value}
    return Result(limit_outputs(outputs, job.monitor))
