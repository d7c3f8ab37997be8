"""The stack trace that a failed node shows to its tenant."""

import linecache
from traceback import walk_tb
from types import FrameType


def format_trace(error: BaseException) -> str:
    """Format the stack of each chained exception. Messages are left out, since one may quote a row."""
    parts = []
    cause: BaseException | None = error
    while cause is not None:
        name = f"{type(cause).__module__}.{type(cause).__qualname__}".removeprefix("builtins.")
        frames = (_format_frame(frame, line) for frame, line in walk_tb(cause.__traceback__))
        parts.append(f"{name}\n{''.join(frames)}")
        cause = cause.__cause__
    return "Caused by ".join(parts)


def _format_frame(frame: FrameType, line: int) -> str:
    """Format a frame by module name, since a file path would reveal the server's folders and accounts."""
    source = linecache.getline(frame.f_code.co_filename, line).strip()
    return f"  {frame.f_globals.get('__name__')}, line {line}, in {frame.f_code.co_name}\n    {source}\n"
