"""The docs stay in step with the code."""

import json
import re
import shlex
import textwrap

import typer
from ruamel.yaml import YAML

from gateway.cli.example import example
from gateway.cli.main import app
from gateway.config.loading import Sources
from gateway.config.presets import PRESETS
from gateway.config.rule_schema import RuleSettings
from gateway.core.problems import KINDS
from gateway.telemetry.exposition import Health, Report
from gateway.telemetry.metrics import OUTCOMES, Metrics
from scripts import reference
from tests.harness.processes import ROOT

PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), ROOT / "bench/README.md", ROOT / "tests/chaos/README.md"]


def page(name):
    return (ROOT / f"docs/{name}.md").read_text()


def test_the_reference_has_every_setting_default_and_preset():
    assert page("configuration") == reference.current(), "run: make docs"
    assert all(f"| `{name}` |" in page("configuration") for name in PRESETS)


def test_every_error_code_has_its_row():
    rows = re.findall(r"^\| `(\w+)` \| (\d+) \| (yes|no)", page("errors"), re.MULTILINE)
    assert sorted(rows) == sorted(
        (code, str(kind.status), "yes" if kind.retry else "no") for code, kind in KINDS.items()
    )


def test_every_metric_outcome_and_event_is_described():
    names = [family.name + "_total" * (family.type == "counter") for family in Report(Metrics(), Health("")).collect()]
    source = "".join(file.read_text() for file in ROOT.glob("gateway/**/*.py"))
    for name in (*names, *set(OUTCOMES) - set(KINDS), *re.findall(r'\b(?:event|_log)\(\s*"(\w+)"', source)):
        assert f"`{name.removeprefix('oncegate_')}`" in page("monitoring")


def test_each_recipe_is_listed():
    assert all(file.name in page("recipes") for file in ROOT.glob("config/examples/*.yaml"))


def blocks(language):
    texts = (file.read_text() for file in PAGES)
    return [textwrap.dedent(one) for text in texts for one in re.findall(rf"(?s)```{language}\n(.*?) *```", text)]


def commands(program):
    """The words of each command in a shell block, or between backticks."""
    inline = [one for file in PAGES for one in re.findall(r"(?<!`)`([^`]+)`(?!`)", file.read_text())]
    lines = [line for block in blocks("sh") for line in block.replace("\\\n", " ").split("\n")]
    found = (re.search(rf"(?:^|/bin/|{{ ){program} ([^>&#]*)", " ".join(line.split())) for line in inline + lines)
    return [shlex.split(re.sub(r"[][]", "", one[1])) for one in found if one]


def test_every_config_loads(tmp_path):
    (tmp_path / "sent-before.html").touch()
    assert len(blocks("yaml")) > 15
    for text in blocks("yaml"):
        config = YAML(typ="safe").load(re.sub(r"\$\{\w+\}", "t" * 32, text))
        config = {"defaults": config} if "errors" in config else config
        (tmp_path / "c.yaml").write_text(json.dumps({"upstream": "http://127.0.0.1:3000"} | config))
        assert Sources(tmp_path / "c.yaml", {}, {}).load().upstream, text


def test_every_command_has_the_names_and_options_that_it_is_shown_with(capsys):
    assert len(commands("oncegate")) > 60
    for words in commands("oncegate"):
        command, rest = typer.main.get_command(app), words
        while hasattr(command, "commands") and rest and not rest[0].startswith("-"):
            command, rest = command.commands[rest[0]], rest[1:]
        options = {name for one in command.params for name in one.opts}
        assert {word for word in rest if word.startswith("-")} <= options, words
        if words[0] == "example" and rest and rest != ["NAME"]:
            example(rest[0])
            assert capsys.readouterr().out, words


def test_every_make_target_exists():
    targets = re.findall(r"(?m)^([\w-]+):", (ROOT / "Makefile").read_text())
    assert commands("make") and {words[0] for words in commands("make")} <= set(targets)


def test_the_story_of_a_request_names_functions_that_exist():
    story = " ".join(page("architecture").partition("## Checking")[0].split())
    named = re.findall(r"`([\w.]+)` in `([\w/]+\.py)`", story)
    assert len(named) > 15
    for name, file in named:
        source = (ROOT / "gateway" / file).read_text()
        assert all(re.search(rf"(def|class) {part}\b", source) for part in name.split(".")), name


def test_the_fences_roll_back_on_each_client_error_that_releases_a_key():
    released = [entry[:3] for entry in RuleSettings.model_fields["release_on"].default if entry.startswith("4")]
    fences = list(ROOT.glob("examples/*/fence.*"))
    rolled_back = [re.search(r"401, 403.*", file.read_text())[0] for file in fences]
    assert len(fences) == 6 and all(status in statuses for status in released for statuses in rolled_back)


def test_links_lead_somewhere():
    for file in PAGES:
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", file.read_text()):
            target = file.parent / path if path else file
            assert target.exists(), f"{file.name}: {path}"
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
                assert anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]
