"""The gate's job: build and test each candidate's cells beside the matrix, leaving its lock and results alone."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from envbuild.catalog.nvidia import applicable
from envbuild.gate.baseline import Baseline
from envbuild.gate.candidates import Candidate, adoption, single
from envbuild.gate.document import Tried
from envbuild.gate.verdict import Finding, Rules, exit_code
from envbuild.pipeline import Options, build_matrix
from envbuild.progress import Progress
from envbuild.records import Row, StoredTarget, merge, read_rows
from envbuild.results import Outcome
from envbuild.shards import Shard, StoredShard, gaps_in, read_shards, split
from envbuild.solver.model import Cell, Target
from envbuild.workspace import Workspace


@dataclass(frozen=True)
class _Pair:
    candidate: Candidate
    origin: Cell
    cell: Cell
    baseline: Row | None


@dataclass
class Gate:
    workspace: Workspace
    baseline: Baseline
    rules: Rules
    options: Options
    progress: Progress
    targets: Sequence[Target]  # those to be judged
    elsewhere: Sequence[Row] = ()  # what other hosts found for the candidates' cells
    rows: dict[str, Row] = field(default_factory=dict)
    stored_shard: StoredShard | None = None

    def run(self, candidates: Sequence[Candidate], shard: Shard | None = None) -> list[Tried]:
        pairs = self._all_pairs(candidates)
        if shard:
            cells = {pair.cell.id: pair.cell for pair in pairs}.values()
            own = sorted(cell.id for cell in split(list(cells), shard.total)[shard.number - 1])
            whole, pairs = self.workspace.split_of(cells), [pair for pair in pairs if pair.cell.id in own]
            self.stored_shard = StoredShard(index=shard.number, count=shard.total, split=whole, cells=tuple(own))
        self._test(pairs, self.options)
        doubtful = [pair for pair in pairs if any(finding.measured for finding in self._findings(pair))]
        if doubtful:
            self.progress.say("Running again, to confirm a fall in accuracy or speed.")
            self._test(pairs, replace(self.options, rerun=True), {pair.cell.id for pair in doubtful})
        return self._concluded(candidates, pairs, [])

    def gather(self, candidates: Sequence[Candidate], paths: Sequence[Path]) -> list[Tried]:
        """Judge what the shards of this very gate found, and build nothing."""
        pairs = self._all_pairs(candidates)
        whole = self.workspace.split_of(pair.cell for pair in pairs)
        own = [path for path in paths if {shard.split for shard in read_shards(path)} == {whole}]
        others = [f"{path} is not a shard of this gate, matrix and lock" for path in paths if path not in own]
        found = {row.id: row for row in merge(row for path in own for row in read_rows(path))}
        self.rows = {pair.cell.id: found.get(pair.cell.id) or Outcome(pair.cell).row for pair in pairs}
        return self._concluded(candidates, pairs, [*gaps_in(own), *others])

    def _concluded(self, candidates: Sequence[Candidate], pairs: Sequence[_Pair], gaps: Sequence[str]) -> list[Tried]:
        tried = [self._conclude(it, [pair for pair in pairs if pair.candidate is it]) for it in candidates]
        lacks = [("the candidates", gap) for gap in gaps] + [("the baseline", gap) for gap in self.baseline.gaps]
        if lacks or self.stored_shard:  # a part can't speak for adopting the whole
            tried = [replace(it, change=None) for it in tried]
        findings = [Finding(what, None, None, "no-evidence", gap) for what, gap in lacks]
        return [*tried, Tried("shards", findings)] if findings else tried

    def _pairs(self, candidate: Candidate) -> list[_Pair]:
        project, pairs = self.workspace.project, []
        solver = project.solver()
        for origin in filter(candidate.concerns, self.workspace.allowed):
            cell = solver.solve(candidate.applied_to(origin))
            if cell.id != origin.id and not any(exclude.takes_cell(cell) for exclude in project.matrix.excludes):
                baseline = self.baseline.find(origin, cell.id, candidate.unchanged_axes(origin))
                pairs.append(_Pair(candidate, origin, cell, baseline))
        return [pair for pair in pairs if self._targets_of(pair)]

    def _targets_of(self, pair: _Pair) -> list[Target | None]:
        served = (*pair.origin.serves, *pair.cell.serves)
        return [it for it in self.targets if it in served] if served else [None]

    def _test(self, pairs: Sequence[_Pair], options: Options, only: set[str] | None = None) -> None:
        outcomes = [Outcome(pair.cell) for pair in pairs if pair.cell.reasons]
        if names := only or {pair.cell.id for pair in pairs if not pair.cell.reasons}:
            # The matrix's own cells stay in, so that the candidates keep their other packages and share their layers.
            project = self.workspace.project
            includes = (*project.matrix.includes, *(single(pair.cell.request) for pair in pairs))
            project = replace(project, matrix=replace(project.matrix, includes=includes), scratch="gate")
            if self.stored_shard:
                project = replace(project, scratch=f"gate/{self.stored_shard.index}-of-{self.stored_shard.count}")
            summary = build_matrix(Workspace(project, sorted(names), seed=self.workspace.lock), options, self.progress)
            outcomes += summary.outcomes
        for outcome in outcomes:
            others = [run for row in self.elsewhere if row.id == outcome.cell.id for run in row.runs]
            # Another host's pass counts only for the same locked files, held to the same suite.
            standards = {run.standard for run in outcome.runs if run.standard}
            usable = [run for run in others if run.standard in standards or run.status == "failed"]
            if len(usable) < len(others):
                self.progress.say(f"{outcome.cell.id}: leaving out runs that had another lock, suite or settings.")
            (self.rows[outcome.cell.id],) = merge([replace(outcome, runs=(*outcome.runs, *usable)).row])

    def _all_pairs(self, candidates: Sequence[Candidate]) -> list[_Pair]:
        """Return every candidate's cells. From now on, each has the checks of the matrix's cells that it varies."""
        pairs = [pair for candidate in candidates for pair in self._pairs(candidate)]
        origins: dict[str, list[Cell]] = {}
        for pair in pairs:
            origins.setdefault(pair.cell.id, []).append(pair.origin)
        project = self.workspace.project
        self.workspace.project = replace(project, suite=replace(project.suite, stands_for=origins))
        return pairs

    def _findings(self, pair: _Pair) -> list[Finding]:
        targets = [StoredTarget(**target.json()) if target else None for target in self._targets_of(pair)]
        row = self.rows[pair.cell.id]
        return [self.rules.judge(row, pair.baseline, target, _lost_packages(pair, row)) for target in targets]

    def _conclude(self, candidate: Candidate, pairs: Sequence[_Pair]) -> Tried:
        findings = list(dict.fromkeys(finding for pair in pairs for finding in self._findings(pair)))
        good = {it.cell for it in findings if it.verdict == "pass" and self.rows[it.cell].status != "failed"}
        good -= {cell.id for cell in self.workspace.cells}
        passed = list({pair.cell.id: pair.cell for pair in pairs if pair.cell.id in good}.values())
        if exit_code(findings, may_be_empty=False) or not passed:
            return Tried(str(candidate), findings)
        return Tried(
            str(candidate), findings, adoption(self.workspace.project, candidate, passed, self.workspace.cells)
        )


def _lost_packages(pair: _Pair, row: Row) -> list[str]:
    """Name what an override gives to the matrix's cell and not to the candidate, unless that gets others instead."""
    if pair.cell.reasons or row.lock is None:
        return []
    before, after = (
        {requirement.name for requirement in applicable(cell.chosen.image.packages, cell.chosen.python)}
        for cell in (pair.origin, pair.cell)
    )
    return [] if after - before else sorted(before - after - {file.name for file in row.lock.files})
