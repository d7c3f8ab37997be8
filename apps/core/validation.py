from collections.abc import Collection

import pydantic
from django.core.exceptions import ValidationError
from django.db import models

from apps.core.errors import Invalid


def validate_and_save(instance: models.Model, *, exclude: Collection[str] = ()) -> None:
    """Validate and save a row, or raise Invalid with all its problems in one message."""
    try:
        instance.full_clean(exclude=exclude)
    except ValidationError as error:
        problems = [
            text if field == "__all__" else f"{field.replace('_', ' ').capitalize()}: {text}"
            for field, texts in error.message_dict.items()
            for text in texts
        ]
        raise Invalid(" ".join(problems)) from None
    instance.save()


def explain_first(error: pydantic.ValidationError) -> str:
    """Format the first validation error of a part of a definition, prefixed with its key."""
    first = error.errors()[0]
    return ": ".join([*map(str, first["loc"][:1]), first["msg"].removeprefix("Value error, ")])
