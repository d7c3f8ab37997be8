from django import forms
from unfold.widgets import UnfoldAdminSelectWidget

from apps.tenants.models import Tenant, list_time_zones


class TenantForm(forms.ModelForm[Tenant]):
    time_zone = forms.ChoiceField(
        choices=lambda: [(name, name) for name in list_time_zones()],
        initial="UTC",
        widget=UnfoldAdminSelectWidget,
        help_text="The tenant's pages show times in this zone.",
    )
