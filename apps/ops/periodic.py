from apps.core import periodic
from apps.ops.retention import wake_for_retention
from apps.ops.tenants.deletion import watch_suspended_tenants

periodic.register(wake_for_retention)
periodic.register(watch_suspended_tenants)
