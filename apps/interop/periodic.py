from apps.core import periodic
from apps.interop.openlineage.intake import mark_silent_runs

periodic.register(mark_silent_runs)
