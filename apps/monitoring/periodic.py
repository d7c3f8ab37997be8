from apps.core import periodic
from apps.monitoring.rollups import update_rollups

periodic.register(update_rollups)
