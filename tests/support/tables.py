"""Reading a page's tables and labelled figures as its user does, without a browser."""

from html.parser import HTMLParser


class Page(HTMLParser):
    """`rows` has each table row's texts by heading, with its `link`. `facts` has each <dd> by its <dt>."""

    def __init__(self, response):
        super().__init__()
        assert response.status_code == 200, response.text[:2000]
        self.rows, self.facts, self.text = [], {}, response.text
        self._row = self._label = self._term = self._id = None
        self._words = []
        self.feed(response.text)

    def handle_starttag(self, tag, attrs):
        attrs = dict(attrs)
        if tag == "tbody":
            self._id = attrs.get("data-id")
        elif tag == "tr":
            self._row = {}
        elif tag in ("td", "dt", "dd"):
            is_name = "tp-name" in attrs.get("class", "")
            self._words, self._label = [], "name" if is_name else attrs.get("data-label")
        elif tag == "a" and self._label == "name":
            self._row["link"] = attrs["href"]

    def handle_data(self, data):
        self._words += data.split()

    def handle_endtag(self, tag):
        text = " ".join(self._words)
        if tag == "td" and self._label:
            self._row[self._label], self._label = text, None
        elif tag == "tr" and "name" in self._row:
            self.rows.append({**self._row, "id": self._id and int(self._id)})
        elif tag == "dt":
            self._term = text
        elif tag == "dd":
            self.facts.setdefault(self._term, text)
