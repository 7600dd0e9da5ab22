"""Which nodes a target stands for, by the labels of NVIDIA's GPU Feature Discovery. No I/O."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

from envbuild.catalog.gpus import Gpu, find_gpu
from envbuild.errors import InputError
from envbuild.solver.model import Target

Object = dict[str, Any]
GPU, PRODUCT = "nvidia.com/gpu", "nvidia.com/gpu.product"
_CAPABILITY = ("nvidia.com/gpu.compute.major", "nvidia.com/gpu.compute.minor")
_BRANCH = ("nvidia.com/cuda.driver-version.major", "nvidia.com/cuda.driver.major")  # its later name, and its first


def has_gpus(node: Object) -> bool:
    return str(node.get("status", {}).get("capacity", {}).get(GPU, "0")) != "0"


def _labels(node: Object) -> Mapping[str, str]:
    return dict(node["metadata"].get("labels", {}))


def _need(key: str, operator: str, *values: object) -> Object:
    return {"key": key, "operator": operator, **({"values": list(map(str, values))} if values else {})}


def terms_for(target: Target, floor: int | None, nodes: Sequence[Object]) -> list[list[Object]]:
    """A node must meet every need of one term. `floor` is the oldest driver branch that runs the cell."""
    if target.node_selector:
        return [[_need(key, "In", value) for key, value in target.node_selector]]
    model = _model(target.gpu, nodes) if target.gpu else []
    if target.driver:
        return [[*model, _need(label, "In", target.driver[0])] for label in _BRANCH]
    if floor and not target.forward_compatibility:
        unknown = [_need(label, "DoesNotExist") for label in _BRANCH]
        return [*([*model, _need(label, "Gt", floor - 1)] for label in _BRANCH), [*model, *unknown]]
    return [model] if model else []


def _model(gpu: Gpu, nodes: Sequence[Object]) -> list[Object]:
    """Other models are ruled out, and none is named, so that a pool which has scaled to nothing still matches."""
    needs = [_need(label, "In", part) for label, part in zip(_CAPABILITY, gpu.capability, strict=True)]
    alike = {_labels(node).get(PRODUCT) for node in matching(nodes, [needs])} if not gpu.name.startswith("sm_") else ()
    others = sorted(product for product in alike if product and _is_another(product, gpu))
    return [*needs, _need(PRODUCT, "NotIn", *others)] if others else needs


def _is_another(product: str, gpu: Gpu) -> bool:
    with contextlib.suppress(InputError):
        return find_gpu(product.removesuffix("-SHARED"), [gpu]).name != gpu.name
    return False


def matching(nodes: Sequence[Object], terms: Sequence[Sequence[Object]]) -> list[Object]:
    def meets(value: str | None, need: Object) -> bool:
        if need["operator"] == "Gt":
            return bool(value and value.isdigit() and int(value) > int(need["values"][0]))
        if need["operator"] == "DoesNotExist":
            return value is None
        return bool((value in need["values"]) == (need["operator"] == "In"))

    def fits(labels: Mapping[str, str]) -> bool:
        return not terms or any(all(meets(labels.get(need["key"]), need) for need in term) for term in terms)

    return [node for node in nodes if fits(_labels(node))]


def hardware_of(nodes: Sequence[Object]) -> list[list[tuple[str, str]]] | None:
    """Their models and drivers, or None unless each node states those. A run stands while this stays the same."""
    kinds = {
        tuple(
            sorted(it for it in _labels(node).items() if it[0] == PRODUCT or it[0].startswith("nvidia.com/cuda.driver"))
        )
        for node in nodes
        if has_gpus(node)
    }
    return sorted(map(list, kinds)) if kinds and all(len(kind) > 1 for kind in kinds) else None
