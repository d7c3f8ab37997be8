"""Take one action on several records. Each is handled alone, so one refusal blocks no other."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from django.core.exceptions import ObjectDoesNotExist, PermissionDenied

from apps.core.errors import Refused

MISSING = "It does not exist, or you may not see it."


@dataclass(frozen=True)
class Outcome:
    key: int | str
    record: Any
    refusal: str

    def describe(self, key_name: str) -> dict[str, Any]:
        return {key_name: self.key, "done": not self.refusal, "refusal": self.refusal}


def act_on_each(keys: Iterable[Any], found: Mapping[Any, Any], act: Callable[[Any], object]) -> list[Outcome]:
    outcomes = []
    for key in dict.fromkeys(keys):
        refusal = "" if key in found else MISSING
        try:
            if not refusal:
                act(found[key])
        except (Refused, PermissionDenied) as error:
            refusal = str(error)
        except ObjectDoesNotExist:  # Someone else deleted it a moment ago.
            refusal = MISSING
        outcomes.append(Outcome(key, found.get(key), refusal))
    return outcomes
