"""No name that a user chooses, such as a workflow's, can be mistaken for a fixed part of an address."""

import re

from django.urls import URLResolver, get_resolver

from apps.portal.web.middleware.tenant import get_urlconf

NAME = re.compile(r"\(\?P<(?:name|slug|source|step)>[^)]*\)")


def list_routes(patterns, prefix=""):
    for one in patterns:
        route = prefix + one.pattern.regex.pattern.lstrip("^")
        yield from (
            list_routes(one.url_patterns, route) if isinstance(one, URLResolver) else [(route, one.callback)]
        )


def write_path(route):
    return re.sub(r"\\Z|[$\\]", "", re.sub(r"\(\?P<\w+>[^)]*\)", "1", route))


def test_every_word_of_an_address_can_be_a_name():
    resolver = get_resolver(get_urlconf("acme"))
    routes = list(list_routes(resolver.url_patterns))
    paths, tried = [write_path(route) for route, _ in routes], 0

    for route, view in routes:
        if found := NAME.search(route):
            start = write_path(route[: found.start()])
            siblings = {
                path.removeprefix(start).partition("/")[0] for path in paths if path.startswith(start)
            }
            for word in filter(re.compile(found[0]).fullmatch, siblings):
                tried += 1
                assert resolver.resolve(f"/{write_path(NAME.sub(word, route))}").func is view, (route, word)

    assert tried > 50
