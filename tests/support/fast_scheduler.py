"""The real scheduler process, except that schedules see the hours from START to END pass in seconds."""

import sys
from datetime import datetime, timedelta

from apps.ops.startup import set_up_django


def main(start, end):
    set_up_django()
    from apps.execution.triggers import schedule
    from apps.ops.supervisor import roles
    from apps.runs.models import Run
    from apps.runs.status import ACTIVE

    now = start

    def database_now():
        nonlocal now
        if not Run.objects.filter(status__in=ACTIVE).exists():
            now += timedelta(minutes=10)
        if now > end:
            sys.exit()
        return now

    schedule.database_now = database_now
    roles.tick(lambda: None)


if __name__ == "__main__":
    main(*map(datetime.fromisoformat, sys.argv[1:]))
