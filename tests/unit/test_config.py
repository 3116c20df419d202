import json
import re

import jsonschema
import pytest
from ruamel.yaml import YAML

from gateway.config.document import ConfigError
from gateway.config.loading import Sources
from gateway.config.routing import plans
from gateway.config.schema import json_schema
from tests.harness.processes import ROOT

EXAMPLES = [ROOT / "config/oncegate.yaml", *sorted(ROOT.glob("config/examples/*.yaml"))]


@pytest.fixture
def load(tmp_path):
    def load(text, flags=None, **environment):
        (tmp_path / "c.yaml").write_bytes(text.encode() if isinstance(text, str) else text)
        return Sources(tmp_path / "c.yaml", flags or {}, environment).load()

    return load


@pytest.mark.parametrize("file", EXAMPLES, ids=lambda file: file.name)
def test_examples_load_and_fit_the_schema_that_they_name(file):
    assert Sources(file, {}, {"SETTLE_TOKEN": "t"}).load().routes
    schema = json.loads((file.parent / re.search(r"\$schema=(\S+)", file.read_text())[1]).read_text())
    jsonschema.validate(YAML(typ="safe").load(file), schema)


def test_the_schema_catches_a_typo():
    with pytest.raises(jsonschema.ValidationError, match="requre_key"):
        jsonschema.validate({"routes": [{"path": "/", "requre_key": True}]}, json_schema())


def test_the_commented_example_holds_the_defaults(load):
    assert dict(Sources(EXAMPLES[0], {}, {}).load()) | {"routes": []} == dict(load("upstream: http://127.0.0.1:3000"))


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: text.replace("\n", "\r\n"),
        lambda text: text.replace("\n", "  \n"),
        lambda text: f"---\n{text}...\n",
        lambda text: text.replace("[POST, PATCH]", "post, Patch").replace("enforce", "Enforce").replace("false", "no"),
    ],
)
def test_a_file_as_people_save_it(load, save):
    text = EXAMPLES[0].read_text()
    assert load(save(text)) == load(text)


def test_yaml_guesses_nothing(load):
    settings = load("upstream: http://a\nadmin: {token: 0123}\ndefaults: {mode: off}\nroutes:\nlimits:\n")
    assert (settings.admin.token, settings.defaults.mode, settings.routes) == ("0123", "off", [])


def test_an_empty_upstream_is_named_once(load):
    with pytest.raises(ConfigError, match=r"^\S+:1: upstream.url: has no value$"):
        load("upstream:")


def test_what_may_be_left_empty(load):
    text = "upstream:\nadmin:\n  token:\nstore:\n"
    text += "routes:\n- &a {path: /a, preset: github}\n- {<<: *a, path: /b, preset: null}"
    settings = load(text, {"--upstream": "http://flag"})
    assert (settings.admin.token, [route.preset for route in settings.routes]) == (None, ["github", None])
    assert not load("upstream: http://a", ONCEGATE_ADMIN_TOKEN="").admin.token  # as docker-compose.yml gives it
    text = "upstream:\n  url: http://a\n  host_header:"
    assert load(text, ONCEGATE_UPSTREAM_HOST_HEADER="b").upstream.host_header == "b"


def test_anchors_and_merges(load):
    settings = load("upstream: http://a\nroutes:\n- &a {path: /a, ttl: 1h}\n- {path: /b, <<: *a}\n")
    assert [(route.path, route.ttl) for route in settings.routes] == [("/a", 3600), ("/b", 3600)]


def test_flags_beat_variables_which_beat_the_file(load):
    text = "upstream: ${UNSET}\nworkers: 2\nlisten: 1\nstore:\n  lease: ${LEASE:-3s}\n  namespace: a${N}\n"
    variables = {"ONCEGATE_WORKERS": "3", "ONCEGATE_LISTEN": "2", "ONCEGATE_PORT": "tcp://10.0.0.1:80", "N": "b"}
    settings = load(
        text, {"--workers": "4", "--upstream": "http://flag"}, **variables, ONCEGATE_DEFAULTS_METHODS="put,post"
    )
    assert (settings.workers, settings.listen.port, settings.upstream.url) == (4, 2, "http://flag")
    assert (settings.store.lease, settings.store.namespace, settings.defaults.methods) == (3, "ab", ["PUT", "POST"])


def test_a_route_beats_its_preset_which_beats_the_defaults(load):
    settings = load(
        "upstream: http://a\ndefaults: {ttl: 1h, wait: 3s}\nroutes: [{path: /, preset: stripe, on_unknown: hold}]"
    )
    route, fallback = (plan.rules for plan in plans(settings))
    assert (route.ttl, route.wait, route.retry_unknown, fallback.ttl) == (7 * 86400, 3, False, 3600)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("workers: 1\nworkers: 2", ":3: workers: is set twice, here and on line 2"),
        ("workers: true", ":2: workers: 'true' is not a whole number"),
        ("ttl: 1h", "ttl: is not a setting here; did you mean to put it under defaults or routes?"),
        ("defaults:\n  ttl: 60", ":3: defaults.ttl: '60' is not a duration"),
        ("defaults:\n  ttl: 0s", "defaults.ttl: must be from 1ms"),
        ("defaults:\n  require_key:", "defaults.require_key: has no value"),
        ("defaults:\n\tttl: 1h", ":3: is indented with a tab"),
        ("defaults: {methods: [POTS]}", "defaults.methods[0]: 'POTS' is not an HTTP method; did you mean 'post'?"),
        ("defaults: {methods: []}", "mode: off"),
        ("defaults: {max_request_size: 1 potato}", "is not a size"),
        ("defaults: {key: Idempotency-Key}", "is not a key source"),
        ("defaults: {key: json:id}", "is not a JSON pointer"),
        ("defaults:\n  key:\n    header: X-Id", "defaults.key.header: write it as one value, header:X-Id"),
        ("routes: [{path: /a, preset: mcp}]", "routes[0].preset: `mcp` needs `tools`"),
        ("routes: [{path: /a, tools: [pay]}]", "routes[0].tools: goes only with `preset: mcp`"),
        ("routes: [{path: /a, protocol: mcp}]", "routes[0].protocol: `mcp` is set by `preset: mcp`"),
        ("defaults: {protocol: json-rpc, replay: status}", "defaults.protocol: needs each call's whole answer"),
        ("defaults: {key: content, retry_count: header:X-Try}", "defaults.retry_count: needs `keep_delivered`"),
        ("defaults: {fingerprint: none}", "defaults.fingerprint: `none` needs a stated `caller`"),
        ("defaults: {caller: [none]}", "defaults.caller[0]"),
        ("defaults: {caller: {jwt: {secret: hunter2}}}", "defaults.caller.jwt.secret: must be at least 32"),
        ("defaults: {caller: {jwt: {claim: sub}}}", "exactly one of"),
        ("defaults: {caller: {jwt: {jwks_url: 'http://a', form: cookie:a}}}", "did you mean 'from'?"),
        ("defaults: {caller: {stable: true}}", "exactly one of ignore, fields, jwt and auth"),
        ("defaults: {caller: {ignore: [X-Nonce]}}", "defaults.caller.ignore[0]: 'X-Nonce' is not a field"),
        ("defaults: {caller: {ignore: [cookie:a]}, fingerprint: none}", "needs a stated `caller`"),
        ("defaults: {caller: {auth: {url: me, id: json:/id}}}", "defaults.caller.auth.url: must be a path"),
        ("defaults: {caller: {auth: {url: /me, id: /id}}}", "write json:/user/id"),
        ("defaults: {caller: {auth: {url: /me}}}", "defaults.caller.auth.id: is required"),
        ("defaults: {fingerprint: {ignore: [sent_at]}}", "query:name or form:name"),
        ("defaults: {unknown_on: ['502+']}", "needs a header's name"),
        (
            "defaults: {release_on: [{status: 200, jsn: /a}]}",
            "release_on[0].jsn: is not a setting; did you mean 'json'?",
        ),
        ("defaults: {release_on: [{redirect_to: /login}]}", "release_on[0].status: is required"),
        ("defaults: {release_on: [{status: 302}]}", "exactly one of json, redirect_to and content_type"),
        ("defaults: {release_on: [{status: 302, redirect_to: login}]}", "a path starts with '/'"),
        ("defaults: {release_on: [{status: 201, redirect_to: /login}]}", "needs a status from 300 to 399"),
        ("defaults: {release_on: [{status: 302, redirect_to: /a, in: [b]}]}", "`in` goes only with `json`"),
        ("defaults: {release_on: [{status: 200, content_type: html}]}", "must be a media type"),
        ("defaults: {empty_body: hide}", "is not one of hide_key, chunked, as_sent"),
        *(
            (f"routes:\n- path: /a\n  {name}:", f":4: routes[0].{name}: has no value")
            for name in ("preset", "host", "upstream", "name")
        ),
        ("routes:\n- path: /a\n  preset: ${PRESET:-}", ":4: routes[0].preset: is empty"),
        ("routes:\n- {path: /a, host: ''}", "routes[0].host: is empty"),
        ("tls:\n  # cert_file: a.pem", ":2: tls: has no value"),
        ("routes: [{path: /, upstream: {url: 'https://a', ca_file: }}]", "upstream.ca_file: has no value"),
        ("routes: [{path: /, upstream: {url: 'http://a', health: }}]", "upstream.health: has no value"),
        ("defaults: {caller: {jwt: {jwks_url: 'http://a', audience: }}}", "jwt.audience: has no value"),
        ("defaults: {caller: {fields: [cookie:a], stable: }}", "caller.stable: has no value"),
        ("defaults: {settle: {lookup: '/a/{key}', result: }}", "settle.result: has no value"),
        ("defaults: {release_on: [{status: 200, json: /a, in: }]}", "release_on[0].in: has no value"),
        ("defaults: {release_on: [{status: 200, json: /a, in: '${CODES:-}'}]}", "release_on[0].in: is empty"),
        ("routes: [{path: /, upstream: [http://a/x, http://b]}]", "must all have the same path"),
        ("routes: [{path: /, upstream: [http://a, b]}]", "upstream.url[1]: must be an http://"),
        ("routes: [{path: /, upstream: 'unix://app.sock'}]", "unix:///run/app.sock"),
        ("routes: [{path: /, upstream: {url: 'http://a', health: {path: healthz}}}]", "as in /healthz"),
        ("routes: [{path: '/{a}.{b}'}]", "once in each"),
        ("routes:\n- {path: /a}\n- {path: /a, methods: post}", ":4: routes[1].path: never matches"),
        ("defaults: {release_on: [5XX, 42]}", "defaults.release_on[1]: '42' is not a status"),
        ("defaults: {timeout: 1h}", "is longer than give_up_after (10m)"),
        ("admin:\n  token: ${NOPE}", ":3: admin.token: the environment variable NOPE is not set"),
        ("admin:\n  token: !hunter2", "put the value in quotes"),
        ("store: {encryption_keys: [hunter2]}", "must be 32 bytes in base64"),
        ("store: {url: 'redis://:hunter2@a/b'}", "database number"),
        ("store: redis://a", "store: must hold settings"),
        ("tls: {cert_file: none.pem}", "none.pem: No such file"),
        ("tls: {cert_file: c.yaml}", "must hold a PEM certificate"),
        ("trusted_proxies: [10.0.0.1/8]", "has host bits set"),
        ("routes:\n  path: /a", "routes: must be a list"),
        ("routes:\n- name: a", ":3: routes[0].path: is required"),
        ("routes:\n- path: /a/*", "write {name} for one whole segment"),
        ("routes:\n- {path: /a, host: 'a:80'}", "no scheme, port or wildcard"),
        ("routes:\n- {path: /a, preset: gihtub}", "did you mean 'github'?"),
        ("routes:\n- {path: /a, name: x}\n- {path: /b, name: x}", ":4: routes[1].name: 'x' is already the name"),
        ("routes:\n- path: /a/{x}\n- path: /a/b", ":4: routes[1].path: never matches"),
        ("defaults:\xa0\n  ttl: 1h", ":2: holds a no-break or zero-width space"),
        ("routes:\n- path: /a\u200b", ":3: holds a no-break or zero-width space"),
        ("a: &a [*a]", "holds itself"),
        ("---\nworkers: 2", "single document"),
        ("# caf\xe9".encode("latin-1"), "save it as UTF-8"),
    ],
)
def test_a_mistake_is_named_once(load, text, message):
    with pytest.raises(ConfigError) as error:
        load(b"upstream: http://a\n" + (text.encode() if isinstance(text, str) else text))
    assert len(error.value.mistakes) == 1 and message in str(error.value)
    assert "hunter2" not in str(error.value)


@pytest.mark.parametrize(
    ("names", "stable"),
    [
        ("X-Api-Key apikey X-User-Id X-Tenant-ID Merchant-Id X-Org-Id X-Organization-Id X-Goog-Api-Key", True),
        ("Authorization X-Auth-Token X-Session-Api-Key X-Jwt-User-Id Cookie", False),
        ("X-Auth X-Amzn-Oidc-Data X-User X-Device-Id X-Key X-Forwarded-Client-Cert", None),
    ],
)
def test_a_header_is_stable_only_by_the_short_list_or_by_the_operators_word(load, names, stable):
    def is_stable(caller):
        return plans(load(f"upstream: http://a\ndefaults: {{caller: {caller}}}"))[0].rules.caller.stable

    for name in names.split():
        if stable is None:
            with pytest.raises(ConfigError, match=f"header:{name.lower()} doesn't tell .* state `stable`"):
                is_stable(f"[header:X-Api-Key, header:{name}]")
        else:
            assert is_stable(f"header:{name}") is stable, name
        assert is_stable(f"[header:{name}, cookie:user-id]") is False
        assert [is_stable(f"{{fields: [header:{name}], stable: {word}}}") for word in ("true", "false")] == [
            True,
            False,
        ]


@pytest.mark.parametrize(
    "line",
    [
        "defaults: {ttl: '${TOKEN}'}", "defaults: {methods: '${TOKEN}'}", "defaults: {release_on: '${TOKEN}'}",
        "defaults: {key: 'header:(${TOKEN}'}", "defaults: {caller: '${TOKEN}'}", "trusted_proxies: '${TOKEN}'",
        "tls: {cert_file: '${TOKEN}'}", "routes: [{path: '${TOKEN}'}]", "routes: [{path: '/a/{${TOKEN}'}]",
        "defaults: {key: {header: '${TOKEN}'}}", "workers: ${TOKEN}",
    ],
)  # fmt: skip
@pytest.mark.parametrize("secret", ["Hunter2", "Hunter2,Hunter3//Hunter4", "Hunter2\n'Hunter3\" é\\"])
def test_a_mistake_never_shows_a_variables_value(load, line, secret):
    with pytest.raises(ConfigError) as error:
        load(f"upstream: http://a\n{line}", TOKEN=secret)
    assert "hunter" not in str(error.value).lower() and "${TOKEN}" in str(error.value)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("```yaml\nupstream: http://a\n```\n", ":1: has a Markdown code fence"),
        ("upstream: http://a\r\n```\r\n", ":2: has a Markdown code fence"),
        ("upstream:\n  url: http://a\n\tkeep_alive: 1s", ":3: is indented with a tab"),
        ("upstream: http://a\nroutes: [{path: /a, preset: webhook}]", "needs the route's own `key`"),
    ],
)
def test_a_pasted_config_is_told_what_is_wrong(load, text, words):
    with pytest.raises(ConfigError, match=words):
        load(text)
