"""The API's addresses, under /api/v1/."""

from django.urls import re_path
from rest_framework.routers import SimpleRouter

from apps.locks.api import LockViewSet
from apps.runs.api import RunViewSet, StartViewSet
from apps.ui.api import refuse_unknown_path
from apps.workflows.api import AgentViewSet, ScheduleViewSet, WorkflowViewSet

router = SimpleRouter()
router.register("workflows", WorkflowViewSet, basename="api-workflow")
router.register("workflows", StartViewSet, basename="api-start")
router.register("locks", LockViewSet, basename="api-lock")
router.register("schedules", ScheduleViewSet, basename="api-schedule")
router.register("agents", AgentViewSet, basename="api-agent")
router.register("runs", RunViewSet, basename="api-run")

urlpatterns = [*router.urls, re_path("", refuse_unknown_path, name="api-unknown")]
