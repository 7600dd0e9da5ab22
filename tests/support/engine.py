"""A Docker engine of the tests' own, so that mock images never take the tags of real ones."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import docker

# A folder with the programs of Docker 25 or later, to test the containerd store instead.
NEWER = os.environ.get("ENVBUILD_TEST_CONTAINERD")
AS_ROOT = [] if os.getuid() == 0 else ["sudo"]
# Stands in for NVIDIA's runtime. It notes what is asked of it, and supplies only the folder that `driver` names.
RUNTIME = """\
import json, os, pathlib, sys
here = pathlib.Path(__file__).parent
if "create" in sys.argv:
    path = pathlib.Path(sys.argv[sys.argv.index("--bundle") + 1], "config.json")
    spec = json.loads(path.read_text())
    with open(here / "requests", "a") as log:
        print(json.dumps(dict(entry.split("=", 1) for entry in spec["process"]["env"])), file=log)
    if (here / "driver").exists():
        source = (here / "driver").read_text()
        spec["mounts"].append({"destination": "/usr/local/nvidia", "source": source, "options": ["rbind", "ro"]})
        path.write_text(json.dumps(spec))
os.execvp("runc", ["runc", *sys.argv[1:]])
"""
# With a program of this name on its PATH, the engine takes `--gpus`.
HOOK = """\
import json, pathlib, sys
spec = json.loads(pathlib.Path(json.load(sys.stdin)["bundle"], "config.json").read_text())
with open(pathlib.Path(__file__).parents[1] / "requests", "a") as log:
    print(json.dumps(dict(entry.split("=", 1) for entry in spec["process"]["env"])), file=log)
"""


class PrivateEngine:
    killed = False

    def __init__(self, folder):
        self.folder, self.url = folder, f"unix://{folder}/docker.sock"

    @property
    def client(self):
        return docker.DockerClient(self.url)

    def requests(self):
        """The environment of each container that was given to the stand-ins since the last call."""
        lines = (self.folder / "requests").read_text().splitlines()
        (self.folder / "requests").write_text("")
        return list(map(json.loads, lines))

    @contextlib.contextmanager
    def supplying(self, driver):
        (self.folder / "driver").write_text(str(driver))
        try:
            yield
        finally:
            (self.folder / "driver").unlink()

    def answers(self):
        with contextlib.suppress(docker.errors.DockerException):
            return self.client.ping()

    def start(self):
        command = [*AS_ROOT, "env", f"PATH={self.path}", "dockerd", "--config-file", self.folder / "daemon.json"]
        with open(self.folder / "log", "a") as log:
            self.process = subprocess.Popen(command, stdout=log, stderr=log)
        deadline = time.monotonic() + 60
        while not self.answers():
            assert self.process.poll() is None and time.monotonic() < deadline, (self.folder / "log").read_text()
            time.sleep(0.1)

    def stop(self, signal="TERM"):
        if self.process.poll() is None and (self.folder / "pid").exists():
            subprocess.run([*AS_ROOT, "kill", f"-{signal}", (self.folder / "pid").read_text().strip()], check=True)
        self.process.wait(120)
        if signal == "KILL":  # its containerd dies with it, but may still look alive to the next one
            self.killed = True
            time.sleep(1)
            subprocess.run([*AS_ROOT, "rm", "-f", self.folder / "run/containerd/containerd.pid"], check=True)

    def remove_cells(self):
        for tag in {tag for image in self.client.images.list("envbuild") for tag in image.tags}:
            self.client.images.remove(tag)

    def scaffolding(self):
        """The containers and images that only a run under way should have."""
        mark = {"label": "org.envbuild.container"}
        return [*self.client.api.containers(all=True, filters=mark), *self.client.api.images(filters=mark)]


def _program(path, code):
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"#!{os.path.realpath(sys.executable)} -S\n{code}")
    path.chmod(0o755)
    return str(path)


@contextlib.contextmanager
def private_engine(route=None, size=None, newer=NEWER):
    """With a size, its folder is a file system of its own, in memory."""
    folder = Path(tempfile.mkdtemp(prefix="engine-", dir="/var/tmp"))  # short, for the sockets' sake
    engine = PrivateEngine(folder)
    if size:
        subprocess.run([*AS_ROOT, "mount", "-t", "tmpfs", "-o", f"size={size}", "tmpfs", folder], check=True)
    (folder / "requests").touch()
    settings = {
        "hosts": [engine.url],
        "group": str(os.getgid()),
        "data-root": str(folder / "data"),
        "exec-root": str(folder / "run"),
        "pidfile": str(folder / "pid"),
        "containerd-namespace": folder.name.replace("_", "x"),
        "bridge": "none",
        **dict.fromkeys(["iptables", "ip6tables", "ip-forward", "ip-masq"], False),
        "features": {"containerd-snapshotter": bool(newer)},
    }
    if route == "runtime":
        settings["runtimes"] = {"nvidia": {"path": _program(folder / "runtime", RUNTIME)}}
    elif route == "request":
        _program(folder / "bin" / "nvidia-container-runtime-hook", HOOK)
    (folder / "daemon.json").write_text(json.dumps(settings))
    engine.path = ":".join(filter(None, [str(folder / "bin"), newer, os.environ["PATH"], "/usr/sbin:/sbin"]))
    try:
        engine.start()
        yield engine
    finally:
        engine.stop()
        if engine.killed:
            shims = f"^[^ ]*containerd-shim-runc-v2 -namespace {settings['containerd-namespace']} "
            subprocess.run([*AS_ROOT, "pkill", "-KILL", "-f", shims], check=False)
        for place in (folder / "run/netns/default", folder / "data", folder):
            subprocess.run([*AS_ROOT, "umount", "--quiet", "--lazy", place], capture_output=True)
        subprocess.run([*AS_ROOT, shutil.which("rm"), "-rf", "--one-file-system", folder], check=True)


def run(image, script, client=None, **options):
    """Return what a shell script prints in an image, or fail with that."""
    options = {"network_mode": "none", "hostname": "localhost", "shm_size": "1g", **options}
    container = (client or docker.from_env(timeout=900)).containers.create(image, ["sh", "-ec", script], **options)
    try:
        container.start()
        code, said = container.wait()["StatusCode"], container.logs().decode()
    finally:
        container.remove(force=True)
    assert code == 0, said
    return said
