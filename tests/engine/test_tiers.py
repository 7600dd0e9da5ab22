"""A change costs what changed: which layers are sent, which downloads are read and which scripts run."""

import hashlib
import zipfile
from pathlib import Path

import pytest

from envbuild.engine import Engine
from envbuild.images import bytecode, finishing
from envbuild.images.layers import Layer
from envbuild.lock.downloads import cache
from envbuild.util.cache import cache_dir
from tests.support.engine import run

pytestmark = [pytest.mark.engine, pytest.mark.network]


class Costs:
    """Notes the work of a build."""

    def __init__(self, monkeypatch):
        self.wheels_sent, self.hashed, self.scripts, self.loads = [], [], [], []
        load = Engine.load
        plain, sha256_file, run_script = Layer.plain, cache.sha256_file, finishing.run_script

        def send(layer):
            self.wheels_sent += [filename.partition("-")[0] for _, filename in layer.wheels]
            return plain(layer)

        def script(engine, image, name, *rest):
            self.scripts.append(name)
            return run_script(engine, image, name, *rest)

        monkeypatch.setattr(Layer, "plain", send)
        monkeypatch.setattr(Engine, "load", lambda *arguments: self.loads.append(load(*arguments)))
        monkeypatch.setattr(cache, "sha256_file", lambda path: (self.hashed.append(path.name), sha256_file(path))[1])
        monkeypatch.setattr(finishing, "run_script", script)
        monkeypatch.setattr(bytecode, "run_script", script)


def image_of(said):
    (cell,) = said.cells.values()
    return cell["image"]


def test_a_change_of_one_package_sends_reads_and_compiles_only_that(matrix, build, engine, mocks, monkeypatch):
    mocks.add("steady", "1.0", {"steady.py": "X = 0"})
    mocks.add("moving", "1.0", {"moving/__init__.py": "X = 1", "moving/old.py": ""})
    new = mocks.add("moving", "2.0", {"moving/__init__.py": "X = 2", "moving/template.py": "{% no python %}"})
    matrix('packages = ["steady", "moving==1.0"]')
    build("--no-smoke")
    matrix('packages = ["steady", "moving==2.0"]')
    costs = Costs(monkeypatch)
    said = build("--no-smoke")
    assert set(said.statuses.values()) == {"planned"}
    assert set(costs.wheels_sent) <= {"moving", "steady"} and costs.scripts == ["wheel_bytecode.py"]
    assert len(costs.loads) == 2  # the Python that compiles, and the image
    assert set(costs.hashed) <= {mocks.sha256(new), mocks.sha256("steady-1.0-py3-none-any.whl")}

    image = engine.client.images.get(image_of(said)).id
    loading = run(image, "python -v -c 'import moving, steady, torch, json; print(moving.X * 111)' 2>&1")
    assert "222" in loading
    for module in (
        "moving/__pycache__/__init__",
        "__pycache__/steady",
        "torch/__pycache__/__init__",
        "json/__pycache__/",
    ):
        assert any(line.startswith("# code object from") and module in line for line in loading.splitlines())
    assert "old.py" not in run(image, "ls /opt/env/lib/python/site-packages/moving")


def test_a_new_apt_package_lies_above_the_stack(matrix, build, engine, monkeypatch):
    plain = engine.client.images.get(image_of(build("--no-smoke")))
    matrix('apt = ["libpopt0"]')
    costs = Costs(monkeypatch)
    image = engine.client.images.get(image_of(build("--no-smoke")))
    assert not any(name.startswith(("nvidia", "torch")) for name in costs.wheels_sent)
    assert costs.scripts == ["finish.py"] and image.id != plain.id
    assert "libpopt.so.0" in run(image.id, "/sbin/ldconfig -p")


def test_a_wheels_bytecode_is_the_same_whatever_is_compiled_beside_it_and_damage_is_mended(
    matrix, build, engine, mocks
):
    code = "".join(f"def name_{number}(shared, words): return shared + 'words'\n" for number in range(20))
    for name in ("alone", "beside"):
        mocks.add(name, "1.0", {f"{name}/m{number}.py": code for number in range(120)})

    def zips_of(name):
        paths = cache_dir().glob("bytecode/*.zip")
        return [path for path in paths if any(f"/{name}/" in member for member in zipfile.ZipFile(path).namelist())]

    matrix('packages = ["alone"]')
    first = image_of(build("--no-smoke"))
    (path,) = zips_of("alone")
    digest = hashlib.sha256(path.read_bytes()).digest()
    Path(path).write_bytes(b"rot")
    engine.client.images.remove(engine.client.images.get(first).id, force=True)
    matrix('packages = ["alone", "beside"]')
    build("--no-smoke")
    assert hashlib.sha256(path.read_bytes()).digest() == digest
    assert len(zipfile.ZipFile(path).namelist()) == 120
