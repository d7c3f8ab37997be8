import gc
import os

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
    # Importing makes many objects and little garbage, so collecting only slows the start.
    gc.disable()
    django.setup()
    gc.freeze()
    gc.enable()
