"""The API's addresses, under /api/v1/."""

from django.urls import re_path
from rest_framework.routers import SimpleRouter

from apps.runs.api import RunViewSet
from apps.ui.api import refuse_unknown_path
from apps.workflows.api import WorkflowViewSet

router = SimpleRouter()
router.register("workflows", WorkflowViewSet, basename="api-workflow")
router.register("runs", RunViewSet, basename="api-run")

urlpatterns = [*router.urls, re_path("", refuse_unknown_path, name="api-unknown")]
