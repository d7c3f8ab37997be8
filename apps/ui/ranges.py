"""The form field of a filter that has two ends, NAME_from and NAME_to."""

from typing import Any

from django import forms
from django_filters.widgets import SuffixedMultiWidget


class RangeWidget(SuffixedMultiWidget):  # type: ignore[misc]
    suffixes = ["from", "to"]


class RangeField(forms.MultiValueField):
    """Cleans to a (from, to) pair in which one end may be None, or to None if both are empty."""

    def __init__(self, *, end: forms.Field, wraps: bool = False, **options: Any) -> None:
        super().__init__((end, end), widget=RangeWidget([end.widget, end.widget]), **options)
        self.wraps = wraps

    def compress(self, data_list: Any) -> tuple[Any, Any] | None:
        low, high = data_list or (None, None)
        if low is None or high is None:
            return None if low is high else (low, high)
        if self.wraps and low == high:
            raise forms.ValidationError("The two ends are the same, so nothing is between them.")
        if low > high and not self.wraps:
            raise forms.ValidationError("The range starts after it ends. Swap the two ends.")
        return low, high
