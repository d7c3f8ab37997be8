from datetime import date, timedelta, tzinfo
from typing import Any

from django import forms
from django.core.validators import MaxValueValidator, MinValueValidator
from django.utils import timezone

from apps.monitoring.figures import CATEGORIES, Bar, Dashboard, Line
from apps.monitoring.periods import Period, cover_days, cover_last_day
from apps.ops.retention import MAX_KEPT_DAYS

PERIODS = {"24h": "Last 24 hours", "7d": "Last 7 days", "30d": "Last 30 days", "custom": "Chosen days"}
DEFAULT_DAYS = 7
MAX_DAYS = 731
DATE_LIMITS = [MinValueValidator(date(2000, 1, 1)), MaxValueValidator(date(2999, 12, 31))]


class DashboardForm(forms.Form):
    """The dashboard's filters, from a page's query string or an API call."""

    period = forms.ChoiceField(choices=list(PERIODS.items()), required=False)
    start = forms.DateField(required=False, validators=DATE_LIMITS)
    end = forms.DateField(required=False, validators=DATE_LIMITS)
    source = forms.CharField(required=False, max_length=100)
    by = forms.ChoiceField(choices=[("source", "Source"), ("workflow", "Workflow")], required=False)
    q = forms.CharField(required=False, max_length=200)
    failures = forms.BooleanField(required=False)
    category = forms.ChoiceField(choices=list(CATEGORIES.items()), required=False)
    kinds = forms.ChoiceField(choices=[("connected", "Connected"), ("all", "All")], required=False)

    def __init__(self, data: Any, zone: tzinfo, prefix: str | None = None) -> None:
        super().__init__(data, prefix=prefix)
        self.zone = zone

    def clean(self) -> dict[str, Any]:
        values, today = self.cleaned_data, timezone.now().astimezone(self.zone).date()
        has_days = values.get("start") or values.get("end")
        period = values["period"] = values.get("period") or ("custom" if has_days else "24h")
        if period != "custom":
            values["start"], values["end"] = today - timedelta(29 if period == "30d" else 6), today
        end = values["end"] = values.get("end") or today
        start = values["start"] = values.get("start") or end - timedelta(DEFAULT_DAYS - 1)
        if start > end:
            raise forms.ValidationError("The period ends before it starts. Change one of its days.")
        if (end - start).days >= MAX_DAYS:
            raise forms.ValidationError(f"A period can have {MAX_DAYS} days at most. Choose a shorter one.")
        return values

    def list_problems(self) -> list[str]:
        return [
            f"{name}: {text}".removeprefix("__all__: ")
            for name, texts in self.errors.items()
            for text in texts
        ]

    def make_period(self) -> Period:
        values = self.cleaned_data
        if values["period"] == "24h":
            return cover_last_day(timezone.now(), self.zone)
        return cover_days(values["start"], values["end"], self.zone)

    @property
    def is_filtered(self) -> bool:
        return any(self.cleaned_data[name] for name in ("q", "failures", "category"))

    def list_bars(self, dashboard: Dashboard, lines: list[Line]) -> list[Bar]:
        return dashboard.list_bars(lines if self.is_filtered else None)

    def list_lines(self, dashboard: Dashboard, by: str) -> list[Line]:
        values = self.cleaned_data
        return dashboard.list_lines(
            by=by,
            search=values["q"],
            failures=values["failures"],
            all_kinds=values["kinds"] == "all",
        )


def _make_days_field(label: str, help_text: str) -> forms.IntegerField:
    return forms.IntegerField(
        label=label, help_text=help_text, required=False, min_value=1, max_value=MAX_KEPT_DAYS
    )


class RetentionForm(forms.Form):
    keep_runs_days = _make_days_field("Days to keep runs", "A run takes its log and rejected rows with it.")
    keep_logs_days = _make_days_field("Days to keep logs", "The run’s error and counts stay.")
    keep_rejects_days = _make_days_field(
        "Days to keep rejected rows", "After that, they cannot be loaded again."
    )
