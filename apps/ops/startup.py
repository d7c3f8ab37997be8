import atexit
import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager

from apps.core.temp_folders import claim_scratch_folder


def set_up_django() -> None:
    """Load the settings and the apps, unless that has been done."""
    import django
    from django.apps import apps

    if apps.ready:
        return
    claim_scratch_folder()
    # Not setdefault: the shell may still name the settings of the user's own Django project.
    os.environ["DJANGO_SETTINGS_MODULE"] = "config.settings"
    with importing():
        django.setup()
    atexit.register(gc.freeze)  # Python would walk every object several times as it exits.


@contextmanager
def importing() -> Iterator[None]:
    """Hide what this block makes from the garbage collector. Importing makes many objects, which last."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
