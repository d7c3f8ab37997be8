import threading

from celery import shared_task
from django.db import connection

from apps.cdc.guard import start_checks
from apps.cdc.models import Subscription
from apps.core.db import outages


@shared_task
def check_slots(agent: str) -> None:
    """Start the checks from a thread, so that many sources delay neither recovery nor alerts."""

    def start() -> None:
        try:
            start_checks(Subscription.objects.filter(agent=agent))
        except outages.ERRORS as error:
            outages.note(error)
        finally:
            connection.close()

    threading.Thread(target=start, name="guard", daemon=True).start()
