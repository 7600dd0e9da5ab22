"""architectures: the framework's binaries and cuDNN hold code that each target can run."""

from __future__ import annotations

import os
from typing import Sequence

from smoke import driver, elf, loader
from smoke.adapters.base import Adapter
from smoke.outcome import Failed, Passed, Unavailable
from smoke.plan import Plan

# A library is built of units, a few of them meant for one architecture alone. It serves a target that can run this
# share of as many units as its best-served architecture can. (cuDNN 8 has PTX for an eighth of them.)
LEAST_SHARE = 0.1


def targets(plan: Plan) -> list[str]:
    """Return the plan's targets, or else the compute capabilities of the GPUs in use."""
    if plan.targets or plan.device == "cpu":
        return plan.targets
    return sorted({gpu["capability"] for gpu in driver.gpus()})


def _runnable(units: Sequence[set[elf.GpuCode]], architecture: int, ptx: bool = True) -> int:
    return sum(any(code.runs_on(architecture) and (ptx or not code.ptx) for code in unit) for unit in units)


def coverage(units: Sequence[set[elf.GpuCode]], target: str) -> str | None:
    """Return "cubin" or "ptx" for the form in which a library serves a target, or None."""
    architecture = int(target.replace(".", ""))
    least = LEAST_SHARE * max(_runnable(units, built) for built in {code.architecture for code in set().union(*units)})
    if _runnable(units, architecture, ptx=False) >= least:
        return "cubin"
    return "ptx" if _runnable(units, architecture) >= least else None


def architectures(adapter: Adapter, plan: Plan) -> Passed:
    wanted = targets(plan)
    if not wanted:
        raise Unavailable("No target was given and no GPU is in use.")
    build = adapter.build()
    # cuDNN's other parts hold engines for chosen architectures, and it does without them elsewhere.
    core = ("libcudnn_ops", "libcudnn_cnn", "libcudnn_adv")
    cudnn = [path for path in loader.cudnn_parts(build) if os.path.basename(path).startswith(core)]
    if build.cudnn_major and not cudnn:  # cuDNN 7 is one library
        cudnn = [loader.locate(f"libcudnn.so.{build.cudnn_major}", build.loader)]
    named = elf.matching(plan.binaries)
    paths = list(dict.fromkeys([*build.kernels, *named, *cudnn]))
    verdicts: dict[str, dict[str, str | None]] = {}
    gaps, unknown = [], []
    for path in paths:
        name = path if os.path.basename(path) in verdicts else os.path.basename(path)
        with elf.Library(path) as library:
            units = library.fatbins()
        if not units and path in named:
            gaps.append(f"{path} holds no GPU code")
        if not units:
            unknown.append(name)
            continue
        verdicts[name] = {target: coverage(units, target) for target in wanted}
        missing = [target for target in wanted if not verdicts[name][target]]
        if missing:
            held = ", ".join(map(str, sorted(set().union(*units))))
            gaps.append(f"{name} has no kernel image for compute capability {', '.join(missing)} (it holds {held})")
    data = {"coverage": verdicts, "unknown": unknown}
    if gaps:
        raise Failed("; ".join(gaps) + ".", data)
    if not any(os.path.basename(path) in verdicts for path in (paths if plan.recipe else build.kernels)):
        raise Unavailable(f"Unknown: the suite can read no GPU code in {plan.framework}'s own binaries.")
    detail = (
        f"{len(verdicts)} {'libraries hold' if len(verdicts) > 1 else 'library holds'} code for {', '.join(wanted)}"
    )
    if named:
        detail += f", among them {', '.join(map(os.path.basename, named))}"
    through_ptx = [target for target in wanted if any(forms[target] == "ptx" for forms in verdicts.values())]
    if through_ptx:
        detail += f"; {', '.join(through_ptx)} relies on PTX, which the driver must be new enough to compile"
    if unknown:
        detail += f"; unknown for {', '.join(unknown)}"
    return Passed(detail + ".", data=data)
