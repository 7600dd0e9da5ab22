"""What `export` writes, started by the real tools. The engine's stand-ins note the request for a GPU."""

import json
import os
from pathlib import Path

import pytest

from tests.support.engine import private_engine
from tests.support.tools import call, install_tools

pytestmark = [pytest.mark.engine, pytest.mark.network, pytest.mark.heavy]
SHOW = "import os, torch; print('imported', os.path.exists('matrix.toml'))"


@pytest.fixture(scope="module")
def programs(tmp_path_factory):
    return install_tools(tmp_path_factory.mktemp("launchers"), "apptainer", "docker-compose", "docker-cli", "nodejs")


@pytest.fixture(scope="module")
def with_gpus():
    with private_engine("request") as engine:
        yield engine


@pytest.fixture
def export(envbuild, build, programs, with_gpus, monkeypatch):
    monkeypatch.setenv("DOCKER_HOST", with_gpus.url)
    monkeypatch.setenv("PATH", f"{os.environ['PATH']}:{programs}")
    monkeypatch.setenv("PWD", os.getcwd())
    os.chmod(".", 0o755)
    build()
    with_gpus.requests()
    return lambda *options: Path(*envbuild("export", "--json", "--format", *options).json["files"]).absolute()


def test_compose_runs_the_image_with_the_gpus(export, programs, with_gpus):
    (compose,) = (path for path in programs.parent.rglob("docker-compose") if path.is_file() and not path.is_symlink())
    Path("override.yaml").write_text("services: {torch: {network_mode: none}}")  # this engine has no bridge
    files = "-f", export("compose"), "-f", "override.yaml"
    assert "imported True" in call(compose, *files, "run", "--rm", "-T", "torch", "python", "-c", SHOW)
    assert with_gpus.requests()


def test_the_dev_container_starts_with_the_gpus(export, programs, with_gpus, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{programs}:{os.environ['PATH']}")
    call("npm", "install", "--prefix", tmp_path / "npm", "@devcontainers/cli")
    config = export("devcontainer")
    document = json.loads(config.read_text())
    config.write_text(json.dumps({**document, "runArgs": [*document["runArgs"], "--network=none"]}))
    tool, where = tmp_path / "npm/node_modules/.bin/devcontainer", ("--workspace-folder", ".", "--config", config)
    container = json.loads(call(tool, "up", *where).splitlines()[-1])["containerId"]
    try:
        assert "imported True" in call(tool, "exec", *where, "python", "-c", SHOW) and with_gpus.requests()
    finally:
        with_gpus.client.api.remove_container(container, force=True)


@pytest.mark.parametrize("published", [False, True])
def test_apptainer_builds_it_and_the_suite_passes_there(
    envbuild, export, repo, adapter, tmp_path, monkeypatch, published
):
    monkeypatch.setenv("APPTAINER_CACHEDIR", str(tmp_path / "apptainer"))
    options = ["--repository", repo, "--level", "verified"] * published
    if published:
        envbuild("publish", repo, "--level", "verified")
    call("apptainer", "build", "--no-https", "--sandbox", "image", export("apptainer", *options))
    inside = "apptainer", "exec", "--userns", "--cleanenv", "--bind", f"{adapter.parents[1]}:/smoke", "image", "python"
    assert "imported True" in call(*inside, "-c", SHOW)
    assert '"status": "pass"' in call(*inside, "/smoke", "--device", "cpu", "--check", "libraries", "--check", "conv")
