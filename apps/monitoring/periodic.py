from apps.core import periodic
from apps.monitoring.rollups import fold_changes

periodic.register(fold_changes)
