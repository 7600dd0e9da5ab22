"""Runs a gate: builds, tests and judges each candidate's cells. The matrix's lock and results are left alone."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from envbuild.config.project import Project
from envbuild.gate.baseline import Baseline
from envbuild.gate.candidates import Candidate, adoption, axes_for
from envbuild.gate.compare import GateRules, exit_code
from envbuild.gate.losses import find_losses
from envbuild.pipeline.main_job import build_matrix
from envbuild.pipeline.options import BuildOptions
from envbuild.pipeline.reuse import shard_fingerprint
from envbuild.pipeline.selection import Selection, select
from envbuild.pipeline.services import Services
from envbuild.results.cell import CellResult, StoredTarget, merge
from envbuild.results.file import ResultsFile, cells_in, gaps_in
from envbuild.results.gate import CandidateReport, GateFinding
from envbuild.results.shards import Shard, StoredShard, split
from envbuild.solver.model import Cell, Target


@dataclass(frozen=True)
class _Pair:
    """A candidate's cell, with the cell of the matrix that it varies and the result that it is compared with."""

    candidate: Candidate
    origin: Cell
    cell: Cell
    baseline: CellResult | None


@dataclass(kw_only=True)
class Gate:
    """Tries candidates against a baseline."""

    selection: Selection  # the matrix's own cells
    baseline: Baseline
    rules: GateRules
    options: BuildOptions
    services: Services
    targets: Sequence[Target]  # those to be judged
    elsewhere: Sequence[CellResult] = ()  # what other hosts found for the candidates' cells
    results: dict[str, CellResult] = field(default_factory=dict)  # of the candidates' cells, by id
    stored_shard: StoredShard | None = None

    def run(self, candidates: Sequence[Candidate], shard: Shard | None = None) -> list[CandidateReport]:
        """Build, test and judge the candidates' cells, or one shard of them."""
        pairs = self._all_pairs(candidates)
        if shard:
            pairs = self._take_shard(pairs, shard)
        self._test(pairs, self.options)
        ids_to_confirm = {pair.cell.id for pair in pairs if any(finding.measured for finding in self._findings(pair))}
        if ids_to_confirm:
            self.services.progress.say("Running again, to confirm a fall in accuracy or speed.")
            self._test(pairs, replace(self.options, rerun=True), ids_to_confirm)
        return self._reports(candidates, pairs, gaps=[])

    def gather(self, candidates: Sequence[Candidate], files: Mapping[Path, ResultsFile]) -> list[CandidateReport]:
        """Judge the results in the files of this gate's shards, and build nothing. Any other file is a gap."""
        pairs = self._all_pairs(candidates)
        fingerprint = self._shard_fingerprint(pairs)
        shard_files = []
        complaints = []
        for path, file in files.items():
            if {shard.split for shard in file.all_shards} == {fingerprint}:
                shard_files.append(file)
            else:
                complaints.append(f"{path} is not a shard of this gate, matrix and lock")
        found = {result.id: result for result in merge(cells_in(shard_files))}
        self.results = {pair.cell.id: found.get(pair.cell.id) or CellResult.planned(pair.cell) for pair in pairs}
        return self._reports(candidates, pairs, gaps=[*gaps_in(shard_files), *complaints])

    def _take_shard(self, pairs: Sequence[_Pair], shard: Shard) -> list[_Pair]:
        """Return the pairs that fall to a shard, and record the shard for the gate's file."""
        cells = split(_distinct_cells(pairs), shard.total)[shard.number - 1]
        cell_ids = tuple(sorted(cell.id for cell in cells))
        self.stored_shard = StoredShard(
            index=shard.number, count=shard.total, split=self._shard_fingerprint(pairs), cells=cell_ids
        )
        return [pair for pair in pairs if pair.cell.id in cell_ids]

    def _shard_fingerprint(self, pairs: Sequence[_Pair]) -> str:
        return shard_fingerprint((pair.cell for pair in pairs), self.selection.project, self.selection.lock)

    def _all_pairs(self, candidates: Sequence[Candidate]) -> list[_Pair]:
        """Return the pairs of every candidate, and give their cells the checks of the matrix's cells that they vary."""
        pairs = [pair for candidate in candidates for pair in self._pairs(candidate)]
        origins: dict[str, list[Cell]] = {}
        for pair in pairs:
            origins.setdefault(pair.cell.id, []).append(pair.origin)
        project = self.selection.project
        project = replace(project, suite=replace(project.suite, varied_cells=origins))
        self.selection = replace(self.selection, project=project)
        return pairs

    def _pairs(self, candidate: Candidate) -> list[_Pair]:
        """Return a pair for each cell that a candidate changes, unless it is excluded or has no target to judge."""
        project = self.selection.project
        solver = project.solver()
        pairs = []
        for origin in filter(candidate.concerns, self.selection.allowed):
            cell = solver.solve(candidate.applied_to(origin))
            if cell.id != origin.id and not any(exclude.matches_cell(cell) for exclude in project.matrix.excludes):
                baseline = self.baseline.find(origin, cell.id, candidate.unchanged_axes(origin))
                pairs.append(_Pair(candidate, origin, cell, baseline))
        return [pair for pair in pairs if self._targets_of(pair)]

    def _targets_of(self, pair: _Pair) -> list[Target | None]:
        """Return the targets to judge a pair on. A matrix with no targets is judged once, for none."""
        served = (*pair.origin.serves, *pair.cell.serves)
        return [target for target in self.targets if target in served] if served else [None]

    def _test(self, pairs: Sequence[_Pair], options: BuildOptions, only: set[str] | None = None) -> None:
        """Build and test the pairs' cells, or only those with these ids, and keep their results."""
        results = [CellResult.planned(pair.cell) for pair in pairs if pair.cell.reasons]
        cell_ids = only or {pair.cell.id for pair in pairs if not pair.cell.reasons}
        if cell_ids:
            trial = select(self._trial_project(pairs), sorted(cell_ids), lock=self.selection.lock)
            results += build_matrix(trial, options, self.services).cells
        for result in results:
            self.results[result.id] = self._with_other_hosts(result)

    def _trial_project(self, pairs: Sequence[_Pair]) -> Project:
        """Add the candidates' cells to the matrix's own, so that they keep its other packages and share its layers."""
        project = self.selection.project
        shard = self.stored_shard
        includes = (*project.matrix.includes, *(axes_for(pair.cell.request) for pair in pairs))
        scratch = f"gate/{shard.index}-of-{shard.count}" if shard else "gate"
        return replace(project, matrix=replace(project.matrix, includes=includes), trial_name=scratch)

    def _with_other_hosts(self, result: CellResult) -> CellResult:
        """Add other hosts' runs. A pass of theirs counts only for the same locked files, held to the same suite."""
        others = [run for other in self.elsewhere if other.id == result.id for run in other.runs]
        standards = {run.standard for run in result.runs if run.standard}
        usable = [run for run in others if run.standard in standards or run.status == "failed"]
        if len(usable) < len(others):
            self.services.progress.say(f"{result.id}: leaving out runs that had another lock, suite or settings.")
        (merged,) = merge([result.model_copy(update={"runs": (*result.runs, *usable)})])
        return merged

    def _findings(self, pair: _Pair) -> list[GateFinding]:
        """Judge a tested pair on each of its targets."""
        result = self.results[pair.cell.id]
        targets = [StoredTarget.of(target) if target else None for target in self._targets_of(pair)]
        locked = result.lock.files if result.lock else ()
        lost = find_losses(self.selection.project.context.overrides, pair.origin, pair.cell, locked)
        return [self.rules.judge(result, pair.baseline, target, lost) for target in targets]

    def _reports(
        self, candidates: Sequence[Candidate], pairs: Sequence[_Pair], gaps: Sequence[str]
    ) -> list[CandidateReport]:
        """Return a report on each candidate, and one more if shards of the candidates or the baseline are missing."""
        reports = [
            self._report(candidate, [pair for pair in pairs if pair.candidate is candidate]) for candidate in candidates
        ]
        missing = [GateFinding("the candidates", None, None, "no-evidence", gap) for gap in gaps]
        missing += [GateFinding("the baseline", None, None, "no-evidence", gap) for gap in self.baseline.gaps]
        if missing or self.stored_shard:  # a part can't speak for adopting the whole
            reports = [replace(report, change=None) for report in reports]
        return [*reports, CandidateReport("shards", missing)] if missing else reports

    def _report(self, candidate: Candidate, pairs: Sequence[_Pair]) -> CandidateReport:
        """Return the findings on one candidate. If they are green, add the change that adopts its new cells."""
        findings = list(dict.fromkeys(finding for pair in pairs for finding in self._findings(pair)))
        passed_ids = {finding.cell for finding in findings if finding.verdict == "pass"}
        passed_ids -= {cell_id for cell_id, result in self.results.items() if result.status == "failed"}
        passed_ids -= {cell.id for cell in self.selection.cells}
        passed = [cell for cell in _distinct_cells(pairs) if cell.id in passed_ids]
        if exit_code(findings, may_be_empty=False) or not passed:
            return CandidateReport(str(candidate), findings)
        change = adoption(self.selection.project, candidate, passed, self.selection.cells)
        return CandidateReport(str(candidate), findings, change)


def _distinct_cells(pairs: Sequence[_Pair]) -> list[Cell]:
    """Return each candidate's cell once. Several cells of the matrix can lead to the same one."""
    return list({pair.cell.id: pair.cell for pair in pairs}.values())
