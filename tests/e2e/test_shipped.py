"""Every recipe, preset and example config meets the clients and APIs of tests/harness/hostile.py.

They are found by looking, so a new one joins by itself. test_advice.py does the same for the lines of advice.
"""

import json
import re
import textwrap

import pytest
from ruamel.yaml import YAML

from gateway.config.presets import PRESETS
from tests.harness.hostile import FAILED, MEANT, OBSERVED, REFRESHED, Attack, World, clients_of
from tests.harness.processes import ROOT

FILES = [*ROOT.glob("config/examples/*.yaml"), ROOT / "config/oncegate.yaml", *ROOT.glob("deploy/*/oncegate.yaml")]
# A page's YAML, or what its shell commands write to a config.
BLOCK = re.compile(r"```yaml\n(.*?)^ *```|oncegate\.yaml <<'END'\n(.*?)^END", re.DOTALL | re.MULTILINE)


def given_up_by(preset):
    """From its row in the table of presets, whose last column says so."""
    row = re.search(rf"^\| `{preset}` \|.*", (ROOT / "docs/configuration.md").read_text(), re.MULTILINE)[0]
    return set(row.split("|")[-2].strip().lower().split(", "))


def shipped():
    """Each config's text, and what it says that it gives up."""
    for file in FILES:
        third_line = re.fullmatch(r"# Gives up: (.*)\.", (text := file.read_text()).split("\n")[2])
        yield pytest.param(text, set(third_line[1].split(", ")) if third_line else None, id=str(file.relative_to(ROOT)))
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))):
        for number, found in enumerate(BLOCK.finditer(page.read_text())):
            text = textwrap.dedent(found[1] or found[2])
            if YAML(typ="safe").load(text).keys() & {"routes", "defaults"}:
                yield pytest.param(text, {OBSERVED} if "mode: observe" in text else None, id=f"{page.name}-{number}")
    for preset in PRESETS:
        key = {"webhook": ", key: header:X-Event-Id", "mcp": ", tools: [pay]"}.get(preset, "")
        yield pytest.param(f"routes: [{{path: /hook, preset: {preset}{key}}}]", None, id=f"preset-{preset}")


@pytest.fixture
def world(stack):
    return World(stack)


def harm_to(text, world, launch, tmp_path):
    """For each route, its preset and what was done to it. Only the addresses and the store are changed."""
    config = YAML(typ="safe").load(re.sub(r"\$\{\w+\}", "a-token", text))
    config |= {"upstream": world.api.url, "store": {"url": f"sqlite:///{tmp_path}/keys.db"}}
    routes = [({} if "preset" in route else config.get("defaults", {})) | route for route in config.get("routes", [])]
    for rules in (config.get("defaults", {}), *config.get("routes", [])):
        rules.pop("upstream", None)
        if isinstance(caller := rules.get("caller"), dict) and "jwt" in caller:
            caller["jwt"]["jwks_url"] = world.issuer.url
        if "lookup" in rules.get("settle", ""):
            rules["wait"] = "0s"  # this API finds nothing
    (file := tmp_path / "shipped.yaml").write_text(json.dumps(config))
    gateway = launch(file=file)
    for route in [*routes, *([config["defaults"] | {"path": "/elsewhere"}] if "defaults" in config else [])]:
        if route.get("mode", "enforce") != "enforce":
            yield None, {OBSERVED: route["path"]}
            continue
        harm = {}
        for client in clients_of(route, world):
            attack = Attack(gateway, client)
            assert attack.honest_retry(refreshed=False), client
            harm |= attack.run()
        # What `mcp` gives up, it gives up only with no `caller`.
        yield None if route.get("preset") == "mcp" and "caller" in route else route.get("preset"), harm


@pytest.mark.parametrize(("text", "declared"), list(shipped()))
def test_nothing_runs_twice_leaks_or_is_dropped_unless_it_says_so(text, declared, world, launch, tmp_path):
    done = set()
    for preset, harm in harm_to(text, world, launch, tmp_path):
        allowed = given_up_by(preset) if preset else declared or set()
        assert harm.keys() <= allowed, harm
        assert not preset or harm.keys() == allowed, "it says that it gives up more than it does"
        done |= harm.keys()
    if text.split("\n")[0].endswith("=../schema.json"):  # a recipe says it all at its top, for its presets too
        assert done == (declared or set())


@pytest.mark.parametrize(
    ("recipe", "before", "after", "harm"),
    [
        ("purchase-form", "# - {status: 200,", "- {status: 200,", FAILED),
        ("purchase-form", "403+body", "403", FAILED),
        (
            "agentic-commerce",
            "caller: header:Authorization",
            "caller: {fields: [header:Authorization], stable: true}",
            REFRESHED,
        ),
        (
            "other-key-names",
            "key: {first_of: [json:/idempotency_key, header:Idempotency-Key]}",
            "key: content\n    caller: header:X-Api-Key",
            MEANT,
        ),
        ("sdk-without-key", "retry_count: header:X-Stainless-Retry-Count\n    keep_delivered: 0s", "", MEANT),
    ],
)
def test_it_finds_a_recipe_that_has_been_made_unsafe(recipe, before, after, harm, world, launch, tmp_path):
    text = (ROOT / f"config/examples/{recipe}.yaml").read_text()
    assert before in text
    assert {name for _, found in harm_to(text.replace(before, after), world, launch, tmp_path) for name in found} == {
        harm
    }
