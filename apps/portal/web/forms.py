from django import forms


class PageForm(forms.Form):
    title = forms.CharField(
        label="Name",
        max_length=40,
        widget=forms.TextInput({"autofocus": True}),
        help_text="Every member sees it in the menu.",
    )
