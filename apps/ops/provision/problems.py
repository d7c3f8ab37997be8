"""Collects a provisioning file's mistakes, so that all are reported at once."""

from collections import defaultdict
from collections.abc import Sequence

from apps.core.errors import Invalid
from apps.engine.definition.document import Problem

MAX_LISTED = 100
MAX_NAMED = 10


class InvalidFile(Invalid):
    def __init__(self, headline: str, problems: Sequence[Problem]) -> None:
        super().__init__("\n".join([headline, *map(str, problems)]))
        self.headline, self.problems = headline, problems


class Problems:
    def __init__(self) -> None:
        # A mistake in the defaults is made for every tenant, and listed once.
        self.slugs: dict[Problem, dict[str, None]] = defaultdict(dict)

    def __bool__(self) -> bool:
        return bool(self.slugs)

    def add(self, line: int, message: str, slug: str = "") -> None:
        self.slugs[Problem(line, message.strip())].update({slug: None} if slug else {})

    def raise_if_any(self, headline: str = "Nothing was saved.") -> None:
        listed = []
        for problem in sorted(self.slugs, key=lambda one: one.line)[:MAX_LISTED]:
            slugs = list(self.slugs[problem])
            whose = f" (tenant{'s' * (len(slugs) > 1)} {name_some(slugs)})" if slugs else ""
            listed.append(Problem(problem.line, problem.message + whose))
        if len(self.slugs) > MAX_LISTED:
            headline += f" These are the first {MAX_LISTED} of {len(self.slugs):,} problems."
        if listed:
            raise InvalidFile(headline, listed)


def name_some(names: Sequence[str]) -> str:
    more = f" and {len(names) - MAX_NAMED:,} more" if len(names) > MAX_NAMED else ""
    return ", ".join(names[:MAX_NAMED]) + more
