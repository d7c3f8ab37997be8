"""A script that calls a task's function. One open file carries the request in and the result out."""

import inspect
import json
import os
import sys
import traceback
from pathlib import Path
from pkgutil import resolve_name
from typing import Any


def call(name: str, arguments: dict[str, Any]) -> dict[str, Any]:
    function = resolve_name(name)
    try:
        inspect.signature(function).bind(**arguments)
    except TypeError as error:
        return {"refused": str(error)}
    return {"value": function(**arguments)}


def main(descriptor: int) -> None:
    os.set_inheritable(descriptor, False)
    # For the built-in tasks, where Towpath runs from a checkout.
    sys.path.append(str(Path(__file__).parents[3]))
    with open(descriptor, "r+", encoding="utf-8") as exchange:
        request = json.load(exchange)
        exchange.seek(0)
        exchange.truncate()
        try:
            answer = json.dumps(call(request["function"], request["arguments"]), default=str)
        except Exception as error:
            traceback.print_exc()
            answer = json.dumps({"raised": type(error).__name__})
        exchange.write(answer)


if __name__ == "__main__":
    main(int(sys.argv[1]))
