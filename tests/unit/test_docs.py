"""The docs stay in step with the code."""

import re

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


def test_the_first_config_of_the_reference_loads(tmp_path):
    (tmp_path / "c.yaml").write_text(re.search(r"```yaml\n(.*?)```", page("configuration"), re.DOTALL)[1])
    assert Sources(tmp_path / "c.yaml", {}, {"ONCEGATE_ADMIN_TOKEN": "t" * 32}).load().routes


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
