"""Real CUDA images, on the usual engine and from the usual cache. Images that a test made are removed after it."""

import contextlib
import json
import os
import subprocess
import sys

import docker
import pytest

from tests.support.command import Said


@pytest.fixture(scope="session")
def client():
    return docker.from_env(timeout=900)


@contextlib.contextmanager
def building(folder, client):
    def tags():
        return {tag for image in client.images.list("envbuild") for tag in image.tags}

    def build(matrix, *options, device="cpu", code=0):
        (folder / "matrix.toml").write_text(matrix)
        command = [sys.executable, "-m", "envbuild", "matrix", "--build", "--device", device, "--json", *options]
        environment = {"ENVBUILD_CIFAR10": "generated", **os.environ}
        done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
        assert done.returncode == code, done.stderr + json.dumps(json.loads(done.stdout or "0"), indent=1)
        return Said(code, done.stdout, done.stderr)

    before = tags()
    try:
        yield build
    finally:
        for tag in tags() - before:
            client.images.remove(tag)


@pytest.fixture
def build(tmp_path, client):
    with building(tmp_path, client) as function:
        yield function


@pytest.fixture(scope="session")
def cells(tmp_path_factory, client):
    """torch with another cuDNN than it pins, and JAX."""
    matrix = """
        matrix = {framework = ["torch==2.8.0", "jax==0.7.2"], cuda = "12.8", cudnn = "9.13", python = "3.12"}
        target = [{gpu = "L4"}]
        image.base = "bootstrap:bookworm"
    """
    with building(tmp_path_factory.mktemp("real"), client) as build:
        yield {cell["framework"]: cell for cell in build(matrix).cells.values()}


@pytest.fixture
def online():
    """What a container needs to reach the package index as this machine does."""
    names = ("pip_index_url", "http_proxy", "https_proxy", "no_proxy")
    environment = {name: value for name, value in os.environ.items() if name.lower() in names}
    mounts = []
    if certificates := os.environ.get("SSL_CERT_FILE"):
        mounts.append(docker.types.Mount("/certificates.pem", certificates, "bind", read_only=True))
        environment["PIP_CERT"] = "/certificates.pem"
    return {"network_mode": "host", "hostname": None, "environment": environment, "mounts": mounts}


@pytest.fixture
def changed(cells, client, online):
    """A framework's image after a script has run in its site-packages."""
    made = []

    def change(framework, script, setting=None, user="0"):
        image = client.images.get(cells[framework]["image"])
        command = ["sh", "-ec", f"cd /opt/env/lib/python/site-packages; {script}"]
        container = client.containers.run(image.id, command, user=user, detach=True, **online)
        try:
            assert container.wait()["StatusCode"] == 0, container.logs().decode()
            made.append(container.commit(changes=setting))
        finally:
            container.remove(force=True)
        return made[-1].id

    yield change
    for image in made:
        image.remove()


@pytest.fixture
def smoke(envbuild):
    return lambda image, *options, code=1: envbuild("smoke", image, "--device", "cpu", "--json", *options, code=code)
