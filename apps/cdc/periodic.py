"""Has workers check the slots that are due. When none is, this is one query."""

from django.db.models import Q
from django.utils import timezone

from apps.cdc.models import Subscription
from apps.cdc.review import UNREVIEWED, review
from apps.core import broker, periodic
from apps.core.db.locks import database_now
from apps.core.db.outages import contained
from apps.core.time_budget import time_budget
from apps.workflows.agents import list_remote_agents

BUDGET_SECONDS = 0.2


@periodic.register
def watch_slots() -> None:
    if not Subscription.objects.filter(UNREVIEWED | Q(check_at__lte=timezone.now())).exists():
        return
    # Done here and not by a worker, since a new version may name another agent.
    for subscription, _ in zip(
        Subscription.objects.filter(UNREVIEWED), time_budget(BUDGET_SECONDS), strict=False
    ):
        with contained(f"review subscription {subscription.pk}"):
            review(subscription)
    due = Subscription.objects.filter(check_at__lte=database_now()).order_by()
    for agent in due.exclude(agent__in=list_remote_agents()).values_list("agent", flat=True).distinct():
        queue = f"guard.{agent}"  # The recovery worker reads it, and runs no load.
        if broker.count_messages(queue) == 0:
            broker.send("apps.cdc.tasks.check_slots", queue, agent, 1)
