"""A real Kubernetes cluster of one node, on the host's loopback. Needs root."""

import contextlib
import fcntl
import hashlib
import json
import os
import secrets
import shlex
import socket
import subprocess
import tarfile
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from tests.support.tools import call, install_tools

# Later kubelets drop cgroup v1 and Debian 12's containerd.
PACKAGES = ["kubernetes-server 1.34.*", "kubernetes-node 1.34.*", "kubernetes-client 1.34.*", "etcd", "cni-plugins"]
CGROUPS = Path("/sys/fs/cgroup")
GPU = "nvidia.com/gpu"
A100 = {  # as NVIDIA's GPU Feature Discovery labels a node
    "nvidia.com/gpu.product": "NVIDIA-A100-SXM4-40GB",
    "nvidia.com/gpu.compute.major": "8",
    "nvidia.com/gpu.compute.minor": "0",
    "nvidia.com/cuda.driver-version.major": "570",
}
SANDBOX = "localhost/pause:1"
SYSTEM = "system:cluster"
# The kubelet and containerd write to fixed paths and to the kernel's settings. The host's must stay as they are.
NODE = """\
for place in /run /var/lib /var/log; do mount -t tmpfs tmpfs $place; done
for name in vm/{overcommit_memory,panic_on_oom} kernel/{panic,panic_on_oops,keys/root_maxkeys,keys/root_maxbytes}; do
    cat /proc/sys/$name >/run/${name##*/}
    mount --bind /run/${name##*/} /proc/sys/$name
done
containerd --config containerd.toml &
until [ -S containerd.sock ]; do kill -0 $!; sleep 0.1; done
ctr --address "$PWD/containerd.sock" --namespace k8s.io images import pause.tar
"""
CONTAINERD = """\
version = 2
root = "{folder}/containerd"
grpc.address = "{folder}/containerd.sock"
disabled_plugins = ["io.containerd.internal.v1.opt"]
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{sandbox}"
restrict_oom_score_adj = true
stream_server_address = "127.0.0.1"
cni = {{ bin_dir = "{programs.parent}/lib/cni", conf_dir = "{folder}/cni" }}
registry.config_path = "{folder}/registries"
"""
# Creates no interface. containerd insists on an address, and brings up the pod's loopback by itself.
CNI = {"cniVersion": "0.4.0", "name": "none", "type": "static", "ipam": {"addresses": [{"address": "127.0.0.2/8"}]}}
AUDIT = {
    "apiVersion": "audit.k8s.io/v1",
    "kind": "Policy",
    "omitStages": ["ResponseStarted", "ResponseComplete", "Panic"],  # one event each, written before the answer
    "rules": [{"level": "None", "users": [SYSTEM, "system:apiserver"]}, {"level": "Metadata"}],
}
KUBELET = {
    "apiVersion": "kubelet.config.k8s.io/v1beta1",
    "kind": "KubeletConfiguration",
    "address": "127.0.0.1",
    "healthzPort": 0,
    "authorization": {"mode": "AlwaysAllow"},
    "enforceNodeAllocatable": [],
    "makeIPTablesUtilChains": False,
    "oomScoreAdj": 0,
    "failSwapOn": False,
    "resolvConf": "",
    "volumePluginDir": "/run/volume-plugins",
    "imageGCHighThresholdPercent": 100,
    "evictionHard": {"memory.available": "1Mi"},  # replaces the defaults, which watch the disk
    "volumeStatsAggPeriod": "5s",
    "nodeStatusUpdateFrequency": "2s",
    "registryPullQPS": 0,
    **dict.fromkeys(["kubeAPIQPS", "kubeAPIBurst", "eventRecordQPS", "eventBurst"], 1000),
}


class Request(NamedTuple):
    verb: str
    resource: str
    subresource: str
    user: str


class Cluster:
    node = "localhost"  # the API server reaches the kubelet by this name

    def __init__(self, folder, programs):
        self.folder, self.programs, self.kubeconfig = folder, programs, folder / "admin.json"
        self._processes, self._audited = {}, 0
        with socket.create_server(("127.0.0.1", 0)) as first, socket.create_server(("127.0.0.1", 0)) as second:
            self._port, self._kubelet_port = first.getsockname()[1], second.getsockname()[1]
        self.url = f"https://127.0.0.1:{self._port}"

    def kubectl(self, *args, stdin=None):
        done = self._kubectl("admin", *args, stdin=stdin)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def items(self, kind):
        return json.loads(self.kubectl("get", kind, "--all-namespaces", "-ojson"))["items"]

    def await_no_pods(self):
        self._until("get", "pods", "--all-namespaces", "-oname", says="")

    def apply_shipped_rbac(self):
        """Returns a kubeconfig for the account that it makes."""
        self.kubectl("apply", "-f", Path(__file__).parents[2] / "examples/kubernetes/rbac.yaml")
        self._until("-nenvbuild", "get", "serviceaccount/default")
        config = json.loads(self.kubeconfig.read_text())
        config["users"][0]["user"]["token"] = self.kubectl(
            "-nenvbuild", "create", "token", "envbuild", "--duration=9h"
        ).strip()
        config["contexts"][0]["context"]["namespace"] = "envbuild"
        self._write("account.json", config)
        return self.folder / "account.json"

    def trust(self, registry):
        """Let the node pull from that `127.0.0.1:PORT` over plain HTTP."""
        self._write(f"registries/{registry}/hosts.toml", f'server = "http://{registry}"\n[host."http://{registry}"]')

    def requests(self):
        """What was asked of the API server since the last call, other than by the cluster itself."""
        with open(self.folder / "audit", "rb") as log:
            log.seek(self._audited)
            lines = [line for line in log if line.endswith(b"\n")]
        self._audited += sum(map(len, lines))
        events = [{**event, **event.get("objectRef", {})} for event in map(json.loads, lines)]
        return [Request(e["verb"], e.get("resource", ""), e.get("subresource", ""), _user(e)) for e in events]

    @contextlib.contextmanager
    def advertise_gpus(self, count, labels):
        before = json.loads(self._until("get", "node", self.node, "-ojsonpath={.metadata.labels}"))
        try:
            self._set_gpus(str(count), labels)
            yield
        finally:
            self._set_gpus(None, {name: before.get(name) for name in labels})

    def start_api_server(self):
        self._start(
            "kube-apiserver",
            f"--bind-address=127.0.0.1 --advertise-address=127.0.0.1 --secure-port={self._port}",
            "--etcd-servers=unix://etcd:1 --endpoint-reconciler-type=none --service-cluster-ip-range=127.1.0.0/24",
            "--tls-cert-file=cert --tls-private-key-file=key --token-auth-file=tokens --authorization-mode=RBAC",
            "--service-account-issuer=tests --service-account-key-file=key --service-account-signing-key-file=key",
            "--kubelet-client-certificate=cert --kubelet-client-key=key --kubelet-preferred-address-types=Hostname",
            "--audit-policy-file=audit.json --audit-log-path=audit --audit-log-maxsize=10000",
        )
        self._until("get", "--raw=/readyz")

    def stop_api_server(self):
        """As in a crash: open connections are cut."""
        self._stop("kube-apiserver")

    def _kubectl(self, user, *args, stdin=None):
        files = [f"--kubeconfig={self.folder}/{user}.json", f"--cache-dir={self.folder}/cache"]
        command = [self.programs / "kubectl", *files, *map(str, args)]
        return subprocess.run(command, input=stdin or "", capture_output=True, text=True)

    def _until(self, *args, says=None):
        deadline = time.monotonic() + 120
        while (done := self._kubectl("system", "--request-timeout=10s", *args)).returncode or (
            says is not None and done.stdout != says
        ):
            dead = [name for name, process in self._processes.items() if process.poll() is not None]
            assert not dead and time.monotonic() < deadline, done.stdout + done.stderr + self._logs(dead)
            time.sleep(0.3)
        return done.stdout

    def _logs(self, names):
        logs = [self.folder / f"{name}.log" for name in names or self._processes]
        return "".join(f"\n{log.name}:\n{log.read_text(errors='replace')[-4000:]}" for log in logs)

    def _set_gpus(self, count, labels):
        patch = {"metadata": {"labels": labels}, "status": {"capacity": {GPU: count}}}
        self._until("patch", "node", self.node, "--subresource=status", "--type=merge", "--patch", json.dumps(patch))
        # The kubelet copies capacity to allocatable, so by then it has seen the labels too.
        template = f'{{{{or (index .status.allocatable "{GPU}") ""}}}}'
        self._until("get", "node", self.node, f"-ogo-template={template}", says=count or "")

    def _start(self, name, *flags, before=""):
        """Every process and mount ends with these namespaces: on a line to stdin, or when pytest dies."""
        assert name not in self._processes, f"{name} is running"
        script = f"{before}{shlex.quote(str(self.programs / name))} {' '.join(flags)} &\nread <&0 &\nwait -n"
        with open(self.folder / f"{name}.log", "a") as log:
            self._processes[name] = subprocess.Popen(
                ["unshare", "--mount", "--pid", "--kill-child", "--mount-proc", "bash", "-ec", script],
                cwd=self.folder,
                env={"PATH": f"{os.environ['PATH']}:/usr/sbin:/sbin"},
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def _stop(self, name):
        process, word = self._processes.pop(name), b"\n"
        for _ in range(120):
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.communicate(word, timeout=1)
                return
            word = None
            for state in CGROUPS.glob(f"freezer/{self.folder.name}/**/freezer.state"):
                with contextlib.suppress(OSError):  # runc may have died between freezing and thawing
                    state.write_text("THAWED")
        process.kill()
        raise TimeoutError(f"{name} does not stop")

    def _write(self, name, content):
        (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        (self.folder / name).write_text(content if isinstance(content, str) else json.dumps(content))

    def _configure(self, registry):
        folder, tokens = self.folder, []
        cert, key = str(folder / "cert"), str(folder / "key")
        request = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=tests -addext subjectAltName=IP:127.0.0.1"
        call(*request.split(), "-out", cert, "-keyout", key)
        for name, user in {"admin": "admin", "system": SYSTEM}.items():
            token = secrets.token_hex()
            tokens.append(f"{token},{user},{user},system:masters\n")
            config = {
                "apiVersion": "v1",
                "kind": "Config",
                "clusters": [{"name": "tests", "cluster": {"server": self.url, "certificate-authority": cert}}],
                "users": [{"name": name, "user": {"token": token}}],
                "contexts": [{"name": "tests", "context": {"cluster": "tests", "user": name}}],
                "current-context": "tests",
            }
            self._write(f"{name}.json", config)
        kubelet = {
            "port": self._kubelet_port,
            "authentication": {"x509": {"clientCAFile": cert}, "webhook": {"enabled": False}},
            "tlsCertFile": cert,
            "tlsPrivateKeyFile": key,
            "cgroupRoot": f"/{folder.name}",
            "containerRuntimeEndpoint": f"unix://{folder}/containerd.sock",
            "podLogsDir": str(folder / "pods"),
        }
        self._write("tokens", "".join(tokens))
        self._write("kubelet.json", KUBELET | kubelet)
        self._write("audit.json", AUDIT)
        self._write("cni/none.conf", CNI)
        self._write("containerd.toml", CONTAINERD.format(folder=folder, programs=self.programs, sandbox=SANDBOX))
        if registry:
            self.trust(registry)

    def _make_sandbox_image(self):
        self._write("pause.c", "int pause(void); int main(void) { for (;;) pause(); }")
        call("gcc", "-static", "-o", self.folder / "pause", self.folder / "pause.c")
        self._pack("layer.tar", "pause")
        layer = "sha256:" + hashlib.sha256((self.folder / "layer.tar").read_bytes()).hexdigest()
        config = {"os": "linux", "architecture": call("dpkg", "--print-architecture").strip()}
        config |= {"config": {"Entrypoint": ["/pause"]}, "rootfs": {"type": "layers", "diff_ids": [layer]}}
        self._write("image.json", config)
        self._write("manifest.json", [{"Config": "image.json", "RepoTags": [SANDBOX], "Layers": ["layer.tar"]}])
        self._pack("pause.tar", "manifest.json", "image.json", "layer.tar")

    def _pack(self, target, *names):
        with tarfile.open(self.folder / target, "w") as archive:
            for name in names:
                archive.add(self.folder / name, name)

    def _boot(self):
        self._start(
            "etcd",
            "--data-dir=etcd --unsafe-no-fsync --listen-peer-urls=unix://etcd:2",
            "--listen-client-urls=unix://etcd:1 --advertise-client-urls=unix://etcd:1",
        )
        self.start_api_server()
        shared = (
            "--kubeconfig=system.json --leader-elect=false --secure-port=0 --kube-api-qps=1000 --kube-api-burst=1000"
        )
        self._start("kube-scheduler", shared)
        self._start(
            "kube-controller-manager",
            f"{shared} --root-ca-file=cert --service-account-private-key-file=key",
            f"--flex-volume-plugin-dir={self.folder}/volume-plugins --node-monitor-grace-period=1h",
        )
        self._start(
            "kubelet",
            "--config=kubelet.json --kubeconfig=system.json",
            f"--root-dir={self.folder}/kubelet --hostname-override={self.node}",
            before=NODE,
        )
        ready = '{.status.conditions[?(@.type=="Ready")].status}{.spec.taints}'
        self._until("get", "node", self.node, f"-ojsonpath={ready}", says="True")
        self._until("get", "serviceaccount/default", "configmap/kube-root-ca.crt")

    def _halt(self):
        with contextlib.ExitStack() as stack:
            for name in self._processes:
                stack.callback(self._stop, name)


def _user(event):
    return event["user"].get("username", "")


def _programs():
    cache = Path.home() / ".cache/envbuild-tests"
    folder = cache / f"kubernetes-{hashlib.sha256(repr(PACKAGES).encode()).hexdigest()[:8]}"
    cache.mkdir(parents=True, exist_ok=True)
    with open(cache / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "complete").exists():
            install_tools(folder, *PACKAGES)
            (folder / "complete").touch()
    return folder / "bin"


def _remove_cgroup(top):
    for path, _, _ in os.walk(top, topdown=False):
        os.rmdir(path)


@contextlib.contextmanager
def running_cluster(registry=None):
    """`registry` is the `127.0.0.1:PORT` of one that the node may pull from over plain HTTP."""
    assert os.getuid() == 0, "the cluster needs root"
    programs = _programs()
    with contextlib.ExitStack() as stack:
        folder = Path(tempfile.mkdtemp(prefix="cluster-", dir="/var/tmp"))  # short, for the sockets' sake
        stack.callback(call, "rm", "-rf", "--one-file-system", folder)
        unified = (CGROUPS / "cgroup.procs").exists()
        for hierarchy in [CGROUPS] if unified else {path.parent.resolve() for path in CGROUPS.glob("*/cgroup.procs")}:
            (hierarchy / folder.name).mkdir()
            stack.callback(_remove_cgroup, hierarchy / folder.name)
        cluster = Cluster(folder, programs)
        stack.callback(cluster._halt)
        cluster._configure(registry)
        cluster._make_sandbox_image()
        cluster._boot()
        yield cluster
