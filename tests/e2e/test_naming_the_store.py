"""No gateway makes a store or a namespace of its own by mistake."""

import shutil

import pytest

from tests.harness.gateway import oncegate
from tests.harness.processes import ROOT, wait_for

UPSTREAM = "upstream: http://127.0.0.1:1\n"


def run(*flags, **options):
    result = oncegate("run", "--admin-listen", 0, *flags, **options)
    assert result.returncode == 1
    return result.stderr


def test_only_a_trial_gets_a_store_that_nobody_named(launch, tmp_path):
    (elsewhere := tmp_path / "elsewhere").mkdir()
    (file := tmp_path / "c.yaml").write_text(UPSTREAM)
    assert "name the store, since the config file is not in" in run("-c", file, "--listen", 0, cwd=elsewhere)
    as_in_the_image = {"ONCEGATE_LISTEN": "0.0.0.0:0"}
    assert "name the store, since the gateway listens on 0.0.0.0" in run("-c", file, env=as_in_the_image, cwd=tmp_path)
    checked = oncegate("check", "-c", file, cwd=elsewhere)
    assert checked.returncode == 0 and "name the store" in checked.stdout
    assert not list(tmp_path.rglob("*.db"))

    launch(file=file).terminate()
    assert "name the store" not in oncegate("check", "-c", file, env=as_in_the_image, cwd=tmp_path).stdout


def test_the_example_config_and_the_image_name_no_store(tmp_path):
    assert "name the store" in run("-c", ROOT / "config/oncegate.yaml", "--listen", 0, cwd=tmp_path)
    assert "ONCEGATE_STORE" not in (ROOT / "Dockerfile").read_text()


@pytest.mark.parametrize("file", sorted(ROOT.glob("deploy/*/oncegate.yaml")), ids=lambda file: file.parent.name)
def test_a_shipped_deployment_does_not_start_without_its_namespace(file, tmp_path):
    said = run("-c", shutil.copy(file, tmp_path), "--listen", 0, cwd=tmp_path)
    assert "store.namespace: is still a blank" in said and "oncegate if you are upgrading" in said


@pytest.fixture(params=["sqlite", "redis", "postgres"])
def url(request, tmp_path):
    """Of a store that no other test uses."""
    if request.param == "sqlite":
        return f"sqlite:///{tmp_path}/keys.db"
    if request.param == "redis":
        return request.getfixturevalue("own_redis").url
    return request.getfixturevalue("shared_postgres").new_database()


def test_an_empty_namespace_beside_the_default_one_must_be_meant(launch, upstream, url):
    earlier = launch(store={"url": url, "namespace": "earlier"})
    assert earlier.post().status == 201
    first = launch(store={"url": url}).post()

    said = run("--upstream", upstream.url, "--listen", 0, "--store", url, env={"ONCEGATE_STORE_NAMESPACE": "shop"})
    assert "set store.namespace to oncegate" in said and "store.new_namespace: true" in said
    assert launch(store={"url": url, "namespace": "oncegate"}).post().is_replay_of(first)
    assert launch(store={"url": url, "namespace": "earlier"}).post().replayed

    meant = launch(store={"url": url, "namespace": "shop", "new_namespace": True}).post()
    assert launch(store={"url": url, "namespace": "shop"}).post().is_replay_of(meant)
    assert upstream.count == 3


def test_that_holds_when_the_store_was_down_at_the_start(launch, upstream, own_redis):
    launch(store={"url": own_redis.url}).post()
    own_redis.kill()
    gateway = launch(store={"url": own_redis.url, "namespace": "shop", "lease": "1s"}, workers=2)
    own_redis.start()
    wait_for(lambda: "new_namespace" in gateway.admin("GET", "/status").body.decode())
    assert {gateway.post().code for _ in range(10)} == {"store_unavailable"}
    assert (upstream.count, gateway.admin("GET", "/readyz").status) == (1, 503)
