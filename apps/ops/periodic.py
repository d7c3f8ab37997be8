from apps.core import periodic
from apps.ops.retention import wake_for_retention

periodic.register(wake_for_retention)
