import itertools
import re
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gateway.core.http.request import split_path
from gateway.core.routing.matching import Matcher
from gateway.core.routing.patterns import Router, parse_pattern

patterns = st.builds(
    lambda parts, rest, host: parse_pattern("/" + "/".join(parts + ["**"] * rest), host),
    st.lists(st.sampled_from(["a", "aab", "{x}", "a{x}", "{x}b", "a{x}b", "aa{x}"]), max_size=2),
    st.booleans(), st.sampled_from([None, "h"]),
)  # fmt: skip
REQUESTS = [
    (host, list(path))
    for host in (b"h", b"other")
    for n in range(4)
    for path in itertools.product([b"a", b"c", b"ab", b"ac", b"cb", b"aab", b"acb", b"aac"], repeat=n)
]


def route(name, mode="enforce"):
    return SimpleNamespace(name=name, rules=SimpleNamespace(mode=mode))


def matches(pattern, host, path):
    fits = len(path) >= len(pattern.segments) if pattern.rest else len(path) == len(pattern.segments)
    return (
        fits
        and pattern.host in (None, host)
        and all(
            re.fullmatch(p if isinstance(p, bytes) else b".+".join(p), s)
            for p, s in zip(pattern.segments, path, strict=False)
        )
    )


@given(st.lists(patterns, max_size=6))
def test_the_tree_finds_the_first_match(routes):
    router = Router([(pattern, index) for index, pattern in enumerate(routes)], None)
    for request in REQUESTS:
        assert router.match(*request) == next(
            (i for i, pattern in enumerate(routes) if matches(pattern, *request)), None
        )


@given(patterns, patterns)
def test_a_route_is_called_hidden_exactly_when_it_is(first, second):
    hidden = Router([(first, True)], False).covering(second)
    assert hidden == all(matches(first, *request) for request in REQUESTS if matches(second, *request))


@pytest.mark.parametrize("path", [b"/a/b", b"//a///b/", b"/a/./c/../b", b"/../a/b", b"/%61%2Fb", b"/a/%2e%2e/a/b"])
def test_spellings_of_one_path(path):
    assert split_path(path) == [b"a", b"b"]


@given(st.lists(patterns, max_size=6, unique=True))
def test_the_short_cut_for_plain_paths_agrees_with_the_tree(routes):
    numbered = [(pattern, route(index)) for index, pattern in enumerate(routes)]
    matcher, router = Matcher(numbered, None), Router(numbered, None)
    for host, path in REQUESTS:
        request = SimpleNamespace(host=host, path=b"/" + b"/".join(path), segments=path)
        assert matcher.match(request) == router.match(host, path)


@pytest.mark.parametrize(
    ("routes", "path", "name"),
    [
        ("/purchase", "/PURCHASE;jsessionid=1", "/purchase"),
        ("/purchase", "/x/..;/%50urchase", "/purchase"),
        ("/Orders/{id}:Pay", "/orders;v=2/7:pay", "/Orders/{id}:Pay"),
        ("/purchase /**", "/Purchase", "/purchase"),
        ("/purchase /**=off", "/Purchase", "/purchase"),
        ("/Pay /pay", "/pay", "/pay"),
        ("/Pay /pay", "/PAY", "/Pay"),
        ("/Pay /pay=off", "/pay", "/pay"),
        ("/pay/** /Pay/now", "/Pay/now", "/Pay/now"),
        ("/a;v=1 /a", "/a;v=2", "/a"),
        ("/health=off", "/Health", "default"),
        ("/pay/**=observe /**", "/Pay/1", "/**"),
    ],
)
def test_another_spelling_reaches_a_route_that_enforces(routes, path, name):
    listed = [
        (
            parse_pattern(one.partition("=o")[0]),
            route(one.partition("=o")[0], "o" + one.partition("=o")[2] if "=o" in one else "enforce"),
        )
        for one in routes.split()
    ]
    request = SimpleNamespace(host=b"h", path=path.encode(), segments=split_path(path.encode()))
    assert Matcher(listed, route("default")).match(request).name == name
