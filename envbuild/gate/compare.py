"""The gate's word on one cell and target, from the candidate's evidence and the baseline's. No I/O."""

from __future__ import annotations

import datetime
import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from packaging.version import Version

from envbuild.catalog.checks import BUILD
from envbuild.config.gate import GateSettings, Waiver
from envbuild.errors import MACHINE, NEGATIVE
from envbuild.results.cell import CellResult, Level, StoredTarget, reaches
from envbuild.results.gate import GateFinding, Word
from envbuild.results.run import Run
from envbuild.solver.selector import MACHINE_AXES

_COMPARED = ("pass", "waived")
_RED = ("regression", "failed", "no-evidence")
NOISE = 3  # standard errors of the difference between two held-out accuracies


def exit_code(findings: Sequence[GateFinding], may_be_empty: bool) -> int:
    words = {finding.verdict for finding in findings}
    if words.intersection(_RED):
        return NEGATIVE
    if "error" in words:
        return MACHINE
    return 0 if may_be_empty or words.intersection(_COMPARED) else NEGATIVE


@dataclass(frozen=True)
class GateRules:
    level: Level
    settings: GateSettings
    today: datetime.date

    def judge(
        self, row: CellResult, baseline: CellResult | None, target: StoredTarget | None, lost: Sequence[str] = ()
    ) -> GateFinding:
        """Judge a candidate on one target. `lost` names what the matrix's cell has and the candidate lacks."""
        word, detail = self._judge(row, baseline, target)
        failed = {check.name for run in _runs_for(row, target) for check in run.failures}
        if row.status == "rejected":
            failed = {BUILD}
        measured = word == "regression" and not failed
        if word in ("regression", "failed") and (waiver := self._waiver(row, failed or {"cifar10"})):
            # What the waiver doesn't name is judged as if its checks had passed. A failed build leaves nothing.
            rest = self._judge(_excused(row, failed), baseline, target, failed) if failed - {BUILD} else ("pass", "")
            if waiver.until < self.today:
                detail += f" (its waiver ended on {waiver.until})"
            elif rest[0] == "pass" or (rest[0] == "regression" and self._waiver(row, {*failed, "cifar10"}) == waiver):
                word, detail, measured = "waived", f"{waiver.reason} (until {waiver.until}): {detail}", False
            else:
                (word, detail), measured = rest, rest[0] == "regression"
        if lost and word in _COMPARED:  # a waiver of some check doesn't cover a loss
            word = "regression"
            detail = f"it is built without {', '.join(lost)}, as no [[override]] gives that to this release"
            waiver = self._waiver(row, {BUILD})
            if waiver and waiver.until < self.today:
                detail += f" (its waiver ended on {waiver.until})"
            elif waiver:
                word, detail = "waived", f"{waiver.reason} (until {waiver.until}): {detail}"
        names = baseline.id if baseline else None, target.name if target else None
        return GateFinding(row.id, *names, word, detail, measured)

    def _judge(
        self, row: CellResult, baseline: CellResult | None, target: StoredTarget | None, waived: Collection[str] = ()
    ) -> tuple[Word, str]:
        if row.status == "rejected":
            return _judge_rejection(row, baseline)
        if why := _unserved(row, target):
            return "drops-target", why
        before = _runs_for(baseline, target) if baseline else []
        failed_before = any(run.status == "failed" for run in before)
        if failures := [check for run in _runs_for(row, target) for check in run.failures]:
            passed_before = not failed_before and any(reaches(run.status, "verified") for run in before)
            return "regression" if passed_before else "failed", f"{failures[0].name}: {failures[0].detail}"
        if error := next((run.error for run in _runs_for(row, target) if run.error), None):
            return "error", error
        where = f" on {target.name}" if target and self.level == "certified" else ""
        if not (runs := row.passes(self.level, target)):
            return "no-evidence", f"the candidate has no {self.level} run{where}"
        if baseline and _unserved(baseline, target):
            return "pass", "the baseline doesn't serve this target"
        earlier = baseline.passes(self.level, target) if baseline else []
        if not earlier and not failed_before:
            return "no-evidence", f"the baseline has no {self.level} run{where} to compare with"
        pairs = [(old, new, name) for old in earlier for new in runs for name in _comparable(old, new)]
        if worse := [said for pair in pairs for said in self._worse(*pair)]:
            return "regression", worse[0]
        if failed_before:
            return "pass", "the baseline failed"
        trained = {name for run in (*earlier, *runs) for name in _trainings(run)}
        if uncompared := sorted(trained - {name for _, _, name in pairs} - set(waived)):
            return "no-evidence", _why_uncompared(uncompared[0], earlier, runs)
        return "pass", ""

    def _worse(self, old: Run, new: Run, name: str) -> Iterator[str]:
        before, after = _trainings(old)[name], _trainings(new)[name]
        whose = f"in {name.partition('/')[0]}, " * ("/" in name)
        variance = sum(it["accuracy"] * (1 - it["accuracy"]) / it.get("held_out", 1000) for it in (before, after))
        if before["accuracy"] - after["accuracy"] > NOISE * math.sqrt(variance):
            yield f"{whose}accuracy fell from {before['accuracy']:.0%} to {after['accuracy']:.0%}"
        is_timed = all(isinstance(data.get("step_seconds"), int | float) for data in (before, after))
        if (
            is_timed
            and new.gpu
            and new.gpu == old.gpu
            and after["step_seconds"] > before["step_seconds"] * self.settings.slowdown
        ):
            times = f"{after['step_seconds'] * 1000:.2f} ms, up from {before['step_seconds'] * 1000:.2f} ms"
            yield f"{whose}a training step on the {new.gpu} takes {times}"

    def _waiver(self, row: CellResult, checks: Collection[str]) -> Waiver | None:
        version, cuda, cudnn, python = row.order
        # The checks of a second framework carry its name, and its release is among the axes.
        second = {name: text for name, text in row.axes.items() if text and all(f"{name}/" in it for it in checks)}
        release = next(((name, Version(text)) for name, text in second.items()), (row.framework, version))
        matching = [
            waiver
            for waiver in self.settings.waivers
            if waiver.when.takes_built(*release, cuda if row.cuda else (), cudnn if row.cudnn else None, python)
            and waiver.when.takes_axes(row.axes)
            and (not waiver.checks or waiver.checks.issuperset(checks))
        ]
        return max(matching, key=lambda waiver: waiver.until, default=None)


def _judge_rejection(row: CellResult, baseline: CellResult | None) -> tuple[Word, str]:
    """A release that the framework lacks a build for is no fault. One that the user's packages can't go with is."""
    unbuilt = [reason for reason in row.reasons if reason.axis not in MACHINE_AXES]
    if not unbuilt:
        return "drops-target", row.reasons[0].message
    if others := [reason for reason in unbuilt if reason.axis != "package"]:
        return "not-yet-supported", others[0].message
    return "regression" if baseline and reaches(baseline.status, "verified") else "failed", unbuilt[0].message


def _why_uncompared(name: str, earlier: Sequence[Run], runs: Sequence[Run]) -> str:
    sides = {"baseline": earlier, "candidate": runs}
    lacking = [side for side, its_runs in sides.items() if all(name not in _trainings(run) for run in its_runs)]
    why = f"the {lacking[0]} reports none" if lacking else "the baseline trained on other data, or for another time"
    return f"the accuracy of {name} can't be compared, as {why}; test the baseline again with the same settings"


def _unserved(row: CellResult, target: StoredTarget | None) -> str | None:
    found = (it for it in row.targets if target and it.name == target.name and not it.served)
    return next((reason.message for other in found for reason in other.reasons), None)


def _excused(row: CellResult, names: Collection[str]) -> CellResult:
    def excused(run: Run) -> Run:
        passed = {"status": "pass", "device": run.device}
        checks = tuple(
            it.model_copy(update={**passed, "data": {"kind": run.cifar10, **it.data}}) if it.name in names else it
            for it in run.checks
        )
        return run.model_copy(update={"checks": checks})

    return row.model_copy(update={"runs": tuple(map(excused, row.runs))})


def _runs_for(row: CellResult, target: StoredTarget | None) -> list[Run]:
    """All but those that ran on another target's kind of GPU."""
    runs = [run for run in row.runs if target is None or run.gpu or run.target in (None, target.label)]
    if target is None or target.capability is None:
        return runs
    elsewhere = {it.capability for it in row.targets if it.served} - {target.capability, None}
    return [run for run in runs if run.capability not in elsewhere]


def _trainings(run: Run) -> dict[str, dict[str, Any]]:
    """By check, as a second framework has its own. A recipe's command may report figures of any kind."""

    def has_figures(data: dict[str, Any]) -> bool:
        figures = [data.get("accuracy"), data.get("held_out", 1000)]
        return all(isinstance(it, int | float) for it in figures) and 0 <= data["accuracy"] <= 1 <= (figures[1] or 0)

    return {it.name: it.data for it in run.checks if it.name.rpartition("/")[2] == "cifar10" and has_figures(it.data)}


def _comparable(old: Run, new: Run) -> list[str]:
    """Name the trainings that both runs did on the same data and for as long."""
    if old.cifar10_id and new.cifar10_id and old.cifar10_id != new.cifar10_id:
        return []
    before, after = _trainings(old), _trainings(new)
    keys = "kind", "images", "epochs"
    return [
        name for name in after if name in before and all(before[name].get(it) == after[name].get(it) for it in keys)
    ]
