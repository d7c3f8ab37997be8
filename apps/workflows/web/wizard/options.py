"""The forms for the options with which a file or a web service is read."""

import json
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


def make_key(label: str | None = None, help_text: str = "") -> forms.Field:
    return forms.CharField(label=label, required=False, max_length=200, help_text=help_text)


def make_text(help_text: str) -> forms.Field:
    widget = forms.Textarea({"rows": 2, "spellcheck": "false"})
    return forms.CharField(required=False, max_length=20_000, widget=widget, help_text=help_text)


def read_query(text: str) -> dict[str, str | list[str]]:
    pairs = parse_qs(text.removeprefix("?"), keep_blank_values=True)
    return {name: values if values[1:] else values[0] for name, values in pairs.items()}


def write_query(values: dict[str, Any]) -> str:
    return urlencode(values, doseq=True, safe="{}$,:/[]@")


class WebOptionsForm(forms.Form):
    """Like FileOptionsForm, for a web service. Most fields are keys under `http`."""

    query = forms.CharField(required=False, max_length=2000, help_text="Such as status=open&limit=100.")
    method = make_choice("Method", {"GET": "GET", "POST": "POST"})
    headers = make_text("One on each line, such as Api-Version: 2. A secret one belongs on the connection.")
    body = make_text("JSON, or a form such as status=open. It is sent with POST.")

    records = make_key(help_text="The key of the array, such as data. A dot if the response is one record.")
    next = make_key("Key of the next URL")
    cursor = make_key("Key of the next cursor")
    cursor_parameter = make_key(help_text="By default, cursor. In the body, such as body.after.")
    page_parameter = make_key(help_text="For numbered pages.")
    first_page = make_count("First page", "By default, 1.")
    offset_parameter = make_key(help_text="For pages by offset.")
    limit = forms.IntegerField(label="Page size", required=False, min_value=1)
    limit_parameter = make_key("Page size parameter", "By default, limit.")
    since_parameter = make_key(help_text="Takes the watermark, if you choose a cursor on the next page.")
    key = make_key("Key of a record's id")
    check_total = forms.TypedChoiceField(
        label="A stated total",
        required=False,
        choices=[("", "Must be reached"), ("False", "Is ignored")],
        coerce=lambda text: False,
    )
    one_page = forms.BooleanField(required=False, label="Read the first page only")
    allow_repeats = forms.BooleanField(required=False, label="Load equal records on different pages")

    parent_path = forms.CharField(
        label="Parent path",
        required=False,
        max_length=1024,
        help_text="The request is sent for each of its records.",
    )
    parent_columns = forms.CharField(
        label="More of the parent's keys to load",
        required=False,
        max_length=2000,
        help_text="With commas between them.",
    )
    parent_not_found = forms.ChoiceField(
        label="A 404 means",
        required=False,
        choices=[("", "The parent has been deleted"), ("skip", "The parent has nothing")],
    )

    date_order = FileOptionsForm.base_fields["date_order"]
    decimal_mark = FileOptionsForm.base_fields["decimal_mark"]

    REQUEST = ("query", "method", "headers", "body")
    PARENT = ("parent_path", "parent_columns", "parent_not_found")
    VALUES = ("date_order", "decimal_mark")

    @classmethod
    def from_options(cls, options: dict[str, Any]) -> "WebOptionsForm":
        http, parent = options.get("http", {}), options.get("parent", {})
        is_json = "json" in http
        texts = {
            "query": write_query(http.get("query", {})),
            "headers": "\n".join(f"{name}: {value}" for name, value in http.get("headers", {}).items()),
            "body": json.dumps(http["json"], ensure_ascii=False)
            if is_json
            else write_query(http.get("form", {})),
            **{f"parent_{name}": value for name, value in parent.items()},
            "parent_columns": ", ".join(parent.get("columns", ())),
        }
        return cls(initial=options | http | texts)

    def clean_query(self) -> dict[str, str | list[str]]:
        return read_query(self.cleaned_data["query"])

    def clean_headers(self) -> dict[str, str]:
        lines = [line.partition(":") for line in self.cleaned_data["headers"].splitlines() if line.strip()]
        if not all(colon for _, colon, _ in lines):
            raise forms.ValidationError("Write each as Name: value.")
        return {name.strip(): value.strip() for name, _, value in lines}

    def clean_body(self) -> dict[str, Any]:
        text = self.cleaned_data["body"]
        if not text.startswith(("{", "[")):
            if text and "=" not in text.partition("{")[0]:
                raise forms.ValidationError(
                    'Write JSON, such as {"query": "..."}, or a form, such as a=1&b=2.'
                )
            return {"form": read_query(text)} if text else {}
        try:
            return {"json": json.loads(text)}
        except (ValueError, RecursionError) as error:
            place = (
                f" at line {error.lineno}, column {error.colno}"
                if isinstance(error, json.JSONDecodeError)
                else ""
            )
            raise forms.ValidationError(f"This is not valid JSON{place}.") from None

    def clean_parent_columns(self) -> list[str]:
        return [name for part in self.cleaned_data["parent_columns"].split(",") if (name := part.strip())]

    def read_options(self) -> dict[str, Any]:
        values = self.cleaned_data
        http = {name: value for name, value in values.items() if value or (value == 0 and value is not False)}
        http |= http.pop("body", {}) | ({"check_total": False} if values["check_total"] is False else {})
        options = {name: http.pop(name, None) for name in ("records", *self.VALUES)}
        parent = {name.removeprefix("parent_"): http.pop(name) for name in self.PARENT if name in http}
        return {name: value for name, value in (options | {"http": http, "parent": parent}).items() if value}
