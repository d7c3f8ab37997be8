"""Reduce an error message to its cause, so that the same failure reads the same in every tenant.

What says *what* failed stays: the names of connections, tables, columns and files, and status and exit codes.
What says *where* or *when* goes: the tenant, hosts, users, databases, schemas, folders, dates and numbers.
"""

import re
from functools import lru_cache

GAP = "…"
MAX_LENGTH = 600  # This bounds the time that the patterns take. The cause comes first in a message.

# Drivers word these differently, and the first that matches wins.
CONNECTION_CODES = ("connection_failed", "login_failed", "unknown_host", "too_many_connections")
CONNECTION_CAUSES = [
    (re.compile(pattern, re.IGNORECASE), cause)
    for pattern, cause in (
        (r"^the bastion .* refused the login", "has a bastion that refused the login"),
        (r"connection ?refused", "refused the connection"),
        (r"password has expired", "has an expired password"),
        (
            r"password authentication failed|access denied for user|refused the user or password"
            r"|(?:was refused|refused the login)\. check its user",
            "refused the user or password",
        ),
        (r"timeout expired|timed out|timeouterror|did not answer within", "did not answer in time"),
        (r"^the host .* was not found", "has a host that was not found"),
        (r"has too many connections", "has too many connections"),
    )
]
_CONNECTION = re.compile(r"\b[Cc]onnection (?!refused|could|to |timeout)([\w.-]*\w)")

# Sentences that say what to try, or that list what one tenant has. They end a message.
_ADVICE = re.compile(
    r"(?<=\.) (?:Check|Add|Set|Use|Give|Grant|Raise|Fix|Make|Ask|Run|See|Write|Name|Perhaps|It has"
    r"|dbt skipped|[\d,]+ more failed|The wait ended"
    r"|Its output|The log|(?:It is|They are|The first \d+ are) among)\b.*"
)
_STATEMENT = re.compile(r"^The statement on line \d+ of the SQL failed\. (?=.)")
_HOST = r"[\w:…-]+(?:\.[\w:…-]+)*"
_OWNERS = "user|role|database|schema|host|server at|server on"
_SCHEMAS = r"(?:[\w$…-]+[\"`]?\.[\"`]?)+"
_LONG_SUFFIXES = "jsonl|ndjson|parquet|duckdb|sqlite|ready"
_MASKS = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (r"\b[a-z][a-z0-9+]*://[^\s\"')]*[^\s\"').,]", GAP),
        (r"(?<![^\s\"'(])/[^\s\"')]*[^\s\"').,:]", GAP),  # an absolute path
        (r"(?<![^\s\"'(])(?:[^\s\"'(/]+/)+(?=[^\s/])", ""),  # the folders of a relative one
        (rf"\b({_OWNERS}) ([\"'`])[^\"'`]*\2(?:@'[^']*')?", rf"\1 {GAP}"),
        (rf"\b(for schema|for database|no bucket|The host|made to|answer from) {_HOST}", rf"\1 {GAP}"),
        (rf"\b(certificate of|answer of|exchange with) {_HOST}", rf"\1 {GAP}"),
        (rf"\b(bastion(?= \S+ of connection)|port \d+ of|fault is at|lost touch with) {_HOST}", rf"\1 {GAP}"),
        (rf"^{_HOST}(?= answered | did not answer | redirects )", GAP),
        (r"(?<![\w.…-])[\w…-]+(?:\.[\w…-]+)+(?=:\d)", GAP),  # a host, before its port
        # A table's schema. Elsewhere than after these words, a short last part may be a file's suffix.
        (rf"\b([Tt]able:? [\"'`]?|relation \"?|view |rows of ){_SCHEMAS}(?=[\w…])", r"\1"),
        (
            r"(?<![\w.$…-])(?<!column )(?<!column: )(?<!constraint failed: )(?<!matches )"
            rf"{_SCHEMAS}(?!{_LONG_SUFFIXES})(?=[\w…]{{5}})",
            "",
        ),
        (r"\b[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}\b|\b(?=[a-f]*\d)[0-9a-f]{12,}\b", GAP),
        (r"(?<=\d:\d\d)(?: [A-Z]{3,5}\b|Z\b| ?[+-]\d\d\b)", ""),  # a time's zone
    )
]
# One digit after a letter is part of a name, as in address1.
_NUMBER = re.compile(r"(?P<kept>(?:answered(?: with)?|exit code|signal) -?\d+|[A-Za-z]\d(?!\d))|\d+")
_GAPS = re.compile(rf"{GAP}(?:[-_.,:/T ]?{GAP})+")
_PLURALS = re.compile(rf"(?<={GAP} )(row|file|table|column|record|test|model)s?\b(?: w(?:as|ere)\b)?")
_FIRST_REJECT = re.compile(r"(?:It|The first) is at .*?(?:line|row) [\d,]*\d(?:, (?=column)|: )")


def strip_advice(message: str) -> str:
    return _ADVICE.sub("", _STATEMENT.sub("", message[:MAX_LENGTH].partition("\n")[0]))


def mask_tenant(text: str, slug: str, name: str) -> str:
    """Mask the tenant's slug and name wherever they are a word, or a part of one such as acme_orders."""
    # Compiling a pattern for each of hundreds of tenants would take longer than all the rest.
    for word in dict.fromkeys((name, slug, slug.replace("-", "_"), slug.upper())):
        pieces = text.split(word) if word else [text]
        text = pieces[0]
        for piece in pieces[1:]:
            text += (word if text[-1:].isalnum() or piece[:1].isalnum() else GAP) + piece
    return text


def mask_numbers(text: str) -> str:
    return _GAPS.sub(GAP, _NUMBER.sub(lambda found: found["kept"] or GAP, text))


def name_connection_cause(code: str, message: str, slug: str, name: str) -> str:
    """Return a few words for a well-known failure to connect, or "" for any other error."""
    if code in CONNECTION_CODES and (connection := _CONNECTION.search(message := message[:MAX_LENGTH])):
        for pattern, cause in CONNECTION_CAUSES:
            if pattern.search(message):
                return f"{mask_numbers(mask_tenant(connection[1], slug, name))} {cause}"
    return ""


def mask_message(message: str, slug: str, name: str) -> str:
    """Return the message without its advice, and with a gap for whatever differs between tenants."""
    return _mask_rest(mask_tenant(strip_advice(message), slug, name))


@lru_cache(maxsize=5_000)  # Without their tenant, most messages of an outage are the same.
def _mask_rest(text: str) -> str:
    if found := _FIRST_REJECT.search(text):
        rest = text[found.end() :].partition(". ")[0]
        return f"Too many rows were rejected: {mask_numbers(rest).rstrip('.')}."
    for pattern, replacement in _MASKS:
        text = pattern.sub(replacement, text)
    return _PLURALS.sub(r"\1s", mask_numbers(text))
