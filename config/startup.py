import gc
import os

import django


def set_up_django() -> None:
    """Load the settings and the apps, unless that has been done."""
    from django.apps import apps

    if apps.ready:
        return
    # Not setdefault: the shell may still name the settings of the user's own Django project.
    os.environ["DJANGO_SETTINGS_MODULE"] = "config.settings"
    # Importing makes many objects and little garbage, so collecting only slows the start.
    gc.disable()
    django.setup()
    gc.freeze()
    gc.enable()
