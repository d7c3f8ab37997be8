"""The forms that say how a file or a web service is read."""

from typing import Any
from urllib.parse import parse_qs, urlencode

from django import forms

WORKED_OUT = ("", "Work it out")


def choose(label: str, choices: dict[str, str]) -> forms.Field:
    return forms.ChoiceField(label=label, required=False, choices=[WORKED_OUT, *choices.items()])


def count(label: str, help_text: str = "") -> forms.Field:
    return forms.IntegerField(label=label, required=False, min_value=0, help_text=help_text)


class FileOptionsForm(forms.Form):
    """Its fields have the names of the options. An empty one is left to be worked out."""

    format = choose("Format", {name: name for name in ("csv", "tsv", "jsonl", "json", "parquet", "xlsx")})
    encoding = forms.CharField(required=False, max_length=40, help_text="Such as cp1252 or utf-16.")
    separator = choose("Separator", {",": "Comma", ";": "Semicolon", "tab": "Tab", "|": "Bar", " ": "Space"})
    quoting = forms.TypedChoiceField(
        label="Double quotes",
        required=False,
        choices=[("", "Enclose fields"), ("False", "Are ordinary text")],
        coerce=lambda text: False,
    )
    decimal_mark = choose("Decimal mark", {".": "Point: 1,234.5", ",": "Comma: 1.234,5"})
    date_order = choose(
        "Date order", {"dmy": "Day, month, year", "mdy": "Month, day, year", "ymd": "Year first"}
    )
    first_year = count("First year", "The earliest that two digits can mean.")
    header_line = count("Header line", "0 if there is none.")
    header_rows = count("Header rows")
    skip_rows = count("Skip rows", "Below the header.")
    footer_rows = count("Footer rows", "To leave out at the end.")
    sheet = forms.CharField(required=False, max_length=200)
    records = forms.CharField(required=False, max_length=200, help_text="The key of a JSON file's array.")
    column_names = forms.CharField(required=False, help_text="With commas between them.")
    null_values = forms.CharField(label="NULL values", required=False, help_text="With commas between them.")

    LISTS = ("column_names", "null_values")

    @classmethod
    def show(cls, options: dict[str, Any]) -> "FileOptionsForm":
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
    first_page = count("First page", "By default, 1.")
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
    def show(cls, options: dict[str, Any]) -> "WebOptionsForm":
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
