"""Runs published images again, as after a change of driver, and holds each against its own certificate."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from envbuild.catalog.checks import BUILT_IN
from envbuild.config.project import Project
from envbuild.config.smoke import SuiteSettings
from envbuild.errors import InputError, MachineError
from envbuild.gate.compare import GateRules
from envbuild.pipeline.options import BuildOptions
from envbuild.pipeline.selection import select
from envbuild.pipeline.services import Services
from envbuild.release.certificate import RefusedError
from envbuild.release.repository import Published, Repository, RevokedError
from envbuild.results.cell import CellResult, selects
from envbuild.results.gate import GateFinding
from envbuild.results.run import Run
from envbuild.runners.docker_gpus import choose_device, identified
from envbuild.runners.standalone import SmokeRequest, smoke_image


def recheck(
    repository: Repository,
    only: Sequence[str],
    rules: GateRules,
    project: Project | None,
    options: BuildOptions,
    services: Services,
) -> tuple[list[GateFinding], list[CellResult]]:
    """The rows can be published, which adds this host's passes to the certificates."""
    listing = [listed for listed in repository.listing(rules.level) if selects(only, listed.id, listed.framework)]
    refused: dict[str, RefusedError] = {}
    findings, rows = [], []
    cells = {cell.id: cell for cell in select(project).allowed} if project else {}
    suite = project.suite if project else SuiteSettings()
    request = SmokeRequest(device=options.device, gpus=options.gpus, settings=suite, cells=cells)
    for published in repository.valid(listing, rules.level, refused):
        for _ in range(2):  # the second time, to confirm a figure
            run = _run(published, request, services)
            row = published.row.model_copy(update={"runs": (run,) if run else ()})
            finding = rules.judge(row, published.row, None)
            if not finding.measured:
                break
        if run:
            findings.append(_unless_checks_are_missing(finding, published.row, run))
            rows.append(row.model_copy(update={"staged": published.reference}))
        else:
            findings.append(replace(finding, verdict="not-yet-supported", detail="it is not for this host's GPU"))
    for tag, refusal in refused.items():
        if not isinstance(refusal, RevokedError):
            findings.append(GateFinding(tag, None, None, "no-evidence", str(refusal)))
    return findings, rows


def _run(published: Published, request: SmokeRequest, services: Services) -> Run | None:
    """None for an image that has no kernels for this GPU. What the solver thinks of the driver is not asked."""
    row, engine = published.row, services.engine()
    device = choose_device(engine, request.device, request.gpus)
    targets = tuple(sorted({it.capability for it in row.targets if it.served and it.capability}))
    settings = _training_as_in(row, request.settings)
    request = replace(request, framework=None if row.axes else row.framework, targets=targets, settings=settings)
    try:
        if engine.image(published.reference) is None:
            with services.progress.step(f"pull {row.id}"):
                engine.pull(published.reference)
        gpus = identified(device, engine, engine.existing(published.reference).id).gpus
        known = {*row.architectures, *(run.capability for run in row.runs)}
        if gpus and gpus[0].capability and gpus[0].capability not in known:
            return None
        return smoke_image(published.reference, request, engine, services.store(), services.progress).run
    except (MachineError, InputError) as error:
        return Run(device=device.kind, error=str(error))


def _unless_checks_are_missing(finding: GateFinding, certified: CellResult, run: Run) -> GateFinding:
    """An image's own checks are in its matrix file. Without them, a pass says less than the certificate does."""
    had = {check.name for earlier in certified.runs if earlier.device == run.device for check in earlier.checks}
    own = {name for name in had if name.rpartition("/")[2] not in BUILT_IN}
    missing = sorted(own - {check.name for check in run.checks})
    if finding.verdict != "pass" or not missing:
        return finding
    detail = f"its certificate has the check {', '.join(missing)}, which didn't run; pass -f with its matrix file"
    return replace(finding, verdict="no-evidence", detail=detail)


def _training_as_in(certified: CellResult, settings: SuiteSettings) -> SuiteSettings:
    """Train for as long as the certificate's latest run did, or the two accuracies couldn't be compared."""
    latest = max(certified.runs, key=lambda run: run.finished or "")
    data = next((check.data for check in latest.checks if check.name == "cifar10"), {})
    images, epochs = data.get("images"), data.get("epochs")
    if isinstance(images, int) and isinstance(epochs, int) and 1000 <= images <= 50_000 and 1 <= epochs <= 1000:
        return replace(settings, cifar10_images=images, cifar10_epochs=epochs)
    return settings
