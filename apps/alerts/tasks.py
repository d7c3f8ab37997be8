from celery import shared_task

from apps.alerts import sending


@shared_task
def send_alerts(agent: str) -> None:
    sending.send_due()


@shared_task
def send_heartbeat(agent: str) -> None:
    sending.send_heartbeat()
