from zoneinfo import available_timezones

from django import forms
from unfold.widgets import UnfoldAdminSelectWidget

from apps.tenants.models import Tenant


def list_time_zones() -> list[tuple[str, str]]:
    return [(name, name) for name in sorted(available_timezones())]


class TenantForm(forms.ModelForm[Tenant]):
    time_zone = forms.ChoiceField(
        choices=list_time_zones,
        initial="UTC",
        widget=UnfoldAdminSelectWidget,
        help_text="The tenant's pages show times in this zone.",
    )
