"""The forms for the options with which a file or a web service is read."""

from typing import Any
from urllib.parse import parse_qs, urlencode

from django import forms

AUTOMATIC = ("", "Automatic")


def make_choice(label: str, choices: dict[str, str]) -> forms.Field:
    return forms.ChoiceField(label=label, required=False, choices=[AUTOMATIC, *choices.items()])


def make_count(label: str, help_text: str = "") -> forms.Field:
    return forms.IntegerField(label=label, required=False, min_value=0, help_text=help_text)


class FileOptionsForm(forms.Form):
    """A file's options, one field for each. An empty field is inferred from the file."""

    format = make_choice(
        "Format", {name: name for name in ("csv", "tsv", "jsonl", "json", "parquet", "xlsx")}
    )
    encoding = forms.CharField(required=False, max_length=40, help_text="Such as cp1252 or utf-16.")
    separator = make_choice(
        "Separator", {",": "Comma", ";": "Semicolon", "tab": "Tab", "|": "Bar", " ": "Space"}
    )
    quoting = forms.TypedChoiceField(
        label="Double quotes",
        required=False,
        choices=[("", "Enclose fields"), ("False", "Are ordinary text")],
        coerce=lambda text: False,
    )
    decimal_mark = make_choice("Decimal mark", {".": "Point: 1,234.5", ",": "Comma: 1.234,5"})
    date_order = make_choice(
        "Date order", {"dmy": "Day, month, year", "mdy": "Month, day, year", "ymd": "Year first"}
    )
    first_year = make_count("First year", "The earliest year that two digits can mean.")
    header_line = make_count("Header line", "0 if there is none.")
    header_rows = make_count("Header rows")
    skip_rows = make_count("Skip rows", "Below the header.")
    footer_rows = make_count("Footer rows", "To leave out at the end.")
    sheet = forms.CharField(required=False, max_length=200)
    records = forms.CharField(required=False, max_length=200, help_text="The key of a JSON file's array.")
    column_names = forms.CharField(required=False, help_text="With commas between them.")
    null_values = forms.CharField(label="NULL values", required=False, help_text="With commas between them.")

    LISTS = ("column_names", "null_values")

    @classmethod
    def from_options(cls, options: dict[str, Any]) -> "FileOptionsForm":
        return cls(initial=options | {name: ", ".join(options.get(name, ())) for name in cls.LISTS})

    def read_options(self) -> dict[str, Any]:
        given = {name: value for name, value in self.cleaned_data.items() if value not in ("", None)}
        return given | {n: [part.strip() for part in given[n].split(",")] for n in self.LISTS if n in given}


class WebOptionsForm(forms.Form):
    """Like FileOptionsForm, for a web service. All but `records` are keys under `http`."""

    records = forms.CharField(required=False, max_length=200, help_text="The key of the array, such as data.")
    query = forms.CharField(required=False, max_length=2000, help_text="Such as status=open&limit=100.")
    next = forms.CharField(label="Key of the next URL", required=False, max_length=200)
    cursor = forms.CharField(label="Key of the next cursor", required=False, max_length=200)
    cursor_parameter = forms.CharField(required=False, max_length=200, help_text="By default, cursor.")
    page_parameter = forms.CharField(required=False, max_length=200, help_text="For numbered pages.")
    first_page = make_count("First page", "By default, 1.")
    offset_parameter = forms.CharField(required=False, max_length=200, help_text="For pages by offset.")
    one_page = forms.BooleanField(required=False, label="Read the first page only")
    key = forms.CharField(label="Key of a record's id", required=False, max_length=200)
    allow_repeats = forms.BooleanField(required=False, label="Load equal records on different pages")
    check_total = forms.TypedChoiceField(
        label="A stated total",
        required=False,
        choices=[("", "Must be reached"), ("False", "Is ignored")],
        coerce=lambda text: False,
    )

    @classmethod
    def from_options(cls, options: dict[str, Any]) -> "WebOptionsForm":
        paging = options.get("http", {})
        return cls(initial=options | paging | {"query": urlencode(paging.get("query", {}), doseq=True)})

    def clean_query(self) -> dict[str, str | list[str]] | None:
        pairs = parse_qs(self.cleaned_data["query"].removeprefix("?"), keep_blank_values=True)
        return {name: values if values[1:] else values[0] for name, values in pairs.items()} or None

    def read_options(self) -> dict[str, Any]:
        values = self.cleaned_data.items()
        paging = {name: value for name, value in values if value not in ("", None) and value is not False}
        if self.cleaned_data["check_total"] is False:
            paging["check_total"] = False
        options = {"records": paging.pop("records", None), "http": paging}
        return {name: value for name, value in options.items() if value}
