"""Chooses names for new targets that nothing uses yet."""

import posixpath
from collections.abc import Callable, Iterator
from itertools import count

MAX_STEM = 58  # leaves room for a number, within PostgreSQL's 63 bytes


def fold_target(name: str) -> str:
    """Normalise a target's name for comparison. Names that may mean one target come out equal."""
    return posixpath.normpath(name.casefold().replace('"', "")).removeprefix("public.").removeprefix("main.")


def list_candidates(name: str) -> Iterator[str]:
    """Yield the name, then the name with _2, _3 and so on. The number goes before a closing quote."""
    yield name
    stem, quote = (name[:-1], '"') if name.endswith('"') else (name[:MAX_STEM], "")
    yield from (f"{stem}_{number}{quote}" for number in count(2))


def choose_free(
    wanted: list[str], avoid: set[str], ending: str, is_taken: Callable[[str], bool] = lambda name: False
) -> list[str]:
    chosen, avoid = [], set(avoid)
    for name in wanted:
        unclaimed = (one for one in list_candidates(name) if fold_target(one + ending) not in avoid)
        chosen.append(next(one for one in unclaimed if not is_taken(one)))
        avoid.add(fold_target(chosen[-1] + ending))
    return chosen
