"""The pod that tests an image. It meets the restricted Pod Security profile, and mounts nothing of its host."""

from __future__ import annotations

import copy
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

from envbuild.catalog.platform import AMD64
from envbuild.config.kubernetes import ClusterSettings
from envbuild.errors import InputError
from envbuild.images import PYTHON
from envbuild.runners.base import NAMELESS, suite_command
from envbuild.runners.kubernetes.nodes import GPU
from envbuild.runners.kubernetes.pod_state import SUITE, TESTED
from envbuild.suite.plan import ROOT, Plan
from envbuild.util.text import read_text

Object = dict[str, Any]
CARRIED = "/envbuild-carried"  # where the suite's own image has it
MANAGED = {"app.kubernetes.io/managed-by": "envbuild"}
RUN_LABEL, HOST_LABEL, CELL_NOTE = "envbuild/run", "envbuild/host", "envbuild/cell"
_KEPT_FOR = 24 * 3600  # seconds for which a finished Job waits for an envbuild that was killed
_UNPACK = f"""
import os, shutil
for folder, _, names in os.walk({CARRIED!r}):
    there = folder.replace({CARRIED!r}, {ROOT!r}, 1)
    os.makedirs(there, exist_ok=True)
    for name in names:
        shutil.copy(os.path.join(folder, name), there)
with open({ROOT!r} + "/plan.json", "wb") as plan:
    plan.write(os.environb[b"ENVBUILD_PLAN"])
"""


def read_patch(path: Path | None) -> Object:
    if path is None:
        return {}
    try:
        patch = json.loads(json.dumps(yaml.safe_load(read_text(path)), default=str))
    except (yaml.YAMLError, RecursionError, ValueError, TypeError) as error:
        raise InputError(f"{path} is not valid YAML", str(error)) from None
    parts = list(patch.items()) if isinstance(patch, dict) else []
    if not parts or not all(key in ("metadata", "spec") and isinstance(it, dict) for key, it in parts):
        raise InputError(f"{path} is not a pod template", "it takes `metadata` and `spec`, and nothing else")
    _patched(_template("image", "suite", "", 1, None, [], ClusterSettings()), patch, path)
    return dict(patch)


def pod_template(
    image: str, suite: str, plan: Plan, terms: Sequence[Sequence[Object]], settings: ClusterSettings, patch: Object
) -> Object:
    gpus = plan.device.count if plan.device.kind == "gpu" else 0
    # Kubernetes expands $(NAME) in a variable, and $$ is its way of writing $.
    document = json.dumps({**plan.document(ROOT), "marked": True}).replace("$", "$$")
    template = _template(image, suite, document, gpus, plan.settings.memory, terms, settings)
    template["spec"]["activeDeadlineSeconds"] = plan.seconds + settings.queue_timeout  # it counts the pull too
    return _patched(template, patch, settings.patch)


def _template(
    image: str,
    suite: str,
    plan: str,
    gpus: int,
    memory: int | None,
    terms: Sequence[Sequence[Object]],
    settings: ClusterSettings,
) -> Object:
    def container(name: str, image: str, command: Sequence[str], variables: Mapping[str, str]) -> Object:
        return {
            "name": name,
            "image": image,
            "command": list(command),
            "env": [{"name": key, "value": value} for key, value in variables.items()],
            "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
            "terminationMessagePolicy": "FallbackToLogsOnError",
            "volumeMounts": [
                {"name": "suite", "mountPath": ROOT, "readOnly": name == TESTED},
                {"name": "work", "mountPath": f"{ROOT}/work"},
                {"name": "shm", "mountPath": "/dev/shm"},
            ],
        }

    # Images ask for every GPU. The device plugin narrows that for a container that was granted some.
    no_gpu = {"NVIDIA_VISIBLE_DEVICES": "void"}
    tested = container(TESTED, image, suite_command(PYTHON), {} if gpus else no_gpu)
    limits = {key: str(value) for key, value in ((GPU, gpus), ("memory", memory)) if value}
    user, group = map(int, NAMELESS.split(":"))
    spec: Object = {
        "restartPolicy": "Never",
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,
        "terminationGracePeriodSeconds": 5,
        "nodeSelector": {"kubernetes.io/arch": AMD64.oci, "kubernetes.io/os": "linux"},
        "securityContext": {
            "runAsNonRoot": True,
            "runAsUser": user,
            "runAsGroup": group,
            "seccompProfile": {"type": "RuntimeDefault"},
        },
        "initContainers": [container(SUITE, suite, [PYTHON, "-ISc", _UNPACK], {**no_gpu, "ENVBUILD_PLAN": plan})],
        "containers": [{**tested, "resources": {"limits": limits}}],
        "volumes": [
            *({"name": name, "emptyDir": {}} for name in ("suite", "work")),
            {"name": "shm", "emptyDir": {"medium": "Memory", "sizeLimit": "1Gi"}},
        ],
        "tolerations": [
            *settings.tolerations,
            *[{"key": GPU, "operator": "Exists", "effect": "NoSchedule"}] * bool(gpus),
        ],
        "imagePullSecrets": [{"name": name} for name in settings.pull_secrets],
    }
    if settings.runtime_class:
        spec["runtimeClassName"] = settings.runtime_class
    if terms:
        required = {"nodeSelectorTerms": [{"matchExpressions": list(term)} for term in terms]}
        spec["affinity"] = {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": required}}
    return {"metadata": {}, "spec": spec}


def _merged(old: Any, new: Any) -> Any:
    """Tables merge, and a null takes a key away. Lists merge by name, or else add up."""
    if isinstance(old, dict) and isinstance(new, dict):
        return {
            key: _merged(old.get(key), new[key]) if key in new else old[key]
            for key in old | new
            if new.get(key, 0) is not None
        }
    if isinstance(old, list) and isinstance(new, list):
        by_name = {it["name"] if isinstance(it, dict) and "name" in it else at: it for at, it in enumerate(old)}
        for at, item in enumerate(new, len(old)):
            key = str(item["name"]) if isinstance(item, dict) and "name" in item else at
            by_name[key] = _merged(by_name.get(key), item)
        return list(by_name.values())
    return copy.deepcopy(new)


def what_runs(spec: Object) -> object:
    """All that decides what is tested. An admission hook may move an image to a mirror, which keeps its digest."""
    ours = [it for it in (*spec.get("initContainers", ()), *spec["containers"]) if it["name"] in (SUITE, TESTED)]
    return spec["restartPolicy"], [(it["image"].rpartition("@")[2], it["command"], it.get("args")) for it in ours]


def _patched(template: Object, patch: Object, path: Path | None) -> Object:
    patched: Object = _merged(template, patch)
    try:
        same = what_runs(patched["spec"]) == what_runs(template["spec"])
        same = same and all(isinstance(patched["metadata"].get(key, {}), dict) for key in ("labels", "annotations"))
    except (KeyError, TypeError, AttributeError):
        same = False
    if not same:
        why = f"it must keep a pod's form, its restartPolicy, and the images and commands of {TESTED} and {SUITE}"
        raise InputError(f"{path} can't be applied", why)
    return patched


def job_of(name: str, template: Object, labels: Mapping[str, str], cell_id: str, settings: ClusterSettings) -> Object:
    """The Job gets the template's labels and annotations too, since that is where queues look."""
    own = template["metadata"]
    about = {
        "labels": {**own.get("labels", {}), **MANAGED, **labels},
        "annotations": {**own.get("annotations", {}), CELL_NOTE: cell_id},
    }
    spec = {
        "backoffLimit": 0,
        "activeDeadlineSeconds": template["spec"].get("activeDeadlineSeconds", 0) + 2 * settings.queue_timeout,
        "ttlSecondsAfterFinished": _KEPT_FOR,
        "template": {**template, "metadata": {**own, **about}},
    }
    return {"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": name, **about}, "spec": spec}
