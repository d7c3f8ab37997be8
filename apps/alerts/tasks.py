from celery import shared_task

from apps.alerts import delivery


@shared_task
def send_alerts(agent: str) -> None:
    delivery.send_due()


@shared_task
def send_heartbeat(agent: str) -> None:
    delivery.send_heartbeat()
