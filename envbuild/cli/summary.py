"""What `envbuild matrix` prints: the solved grid, what --build did, or what --dry-run says it would do."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import TYPE_CHECKING

from envbuild import api
from envbuild.cli.grid import show_grid
from envbuild.cli.output import say
from envbuild.report import outdated_notes, tally, where
from envbuild.results.cell import CellResult
from envbuild.util.files import human_size
from envbuild.util.text import plural

if TYPE_CHECKING:
    from envbuild.pipeline.build_plan import Forecast
    from envbuild.pipeline.main_job import BuildSummary
    from envbuild.pipeline.options import BuildOptions


def show_matrix(result: api.MatrixResult) -> None:
    """Print whichever kind of result this is."""
    if result.jobs is not None:
        print(json.dumps(result.json()))
    elif result.forecast:
        _show_forecast(result.forecast)
    elif result.build and result.options:
        _show_build(result, result.build, result.options)
    else:
        show_grid(result.cells, result.targets)
        statuses = [cell.status for cell in result.cells]
        say(tally(statuses) + (" Add --build to build and test them." if "planned" in statuses else ""))


def _show_forecast(forecast: Forecast) -> None:
    rows = [("", "download", "build", "run")] if forecast.cells else []
    for cell in forecast.cells:
        download = human_size(cell.download_bytes) if cell.download_bytes else "-"
        build = human_size(cell.build_bytes) if cell.build else "-"
        rows.append((cell.id, download, build, "yes" if cell.run else "-"))
    id_width = max((len(cell.id) for cell in forecast.cells), default=0)
    for cell_id, *figures in rows:
        print(cell_id.ljust(id_width) + "".join(figure.rjust(10) for figure in figures))
    builds = sum(cell.build for cell in forecast.cells)
    runs = sum(cell.run for cell in forecast.cells)
    print()
    say(
        f"Would download {human_size(forecast.download_bytes)}, build {plural(builds, 'image')} from about "
        f"{human_size(forecast.build_bytes)} of new layers, and run the suite in {runs}."
    )
    if builds:
        batches = f" at a time, in {len(forecast.batches)} batches" if len(forecast.batches) > 1 else ""
        say(f"That takes about {human_size(forecast.disk_bytes)} of disk{batches}.")
    if forecast.obstacle:
        say(forecast.obstacle, "It would stop: ", "red")


def _show_build(result: api.MatrixResult, build: BuildSummary, options: BuildOptions) -> None:
    from envbuild.cli.release import show_published
    from envbuild.cli.runs import show_trouble

    cells = result.cells
    print()
    show_grid(cells, result.targets)
    for cell in cells:
        for run in cell.runs:
            if run.status in ("failed", "error"):
                show_trouble(cell.id, run)
    _show_tally(build)
    if options.smoke:
        _show_levels(build)
    else:
        say(f"{plural(sum(bool(cell.image) for cell in cells), 'image')} built, and none tested.")
    _show_caveats(cells)
    staged = [cell.staged.partition("@")[0] for cell in cells if cell.staged]
    if staged:
        say(f"{', '.join(dict.fromkeys(staged))} holds {plural(len(staged), 'staged image')}.")
    if build.dropped and options.budget:
        say(f"{plural(len(build.dropped), 'image')} dropped from the engine, to keep to the budget.")
    if options.publish:
        print()
        show_published(build.published, options.level, bool(options.key))
    passed = [cell.id for cell in cells if cell.status in ("certified", "verified")]
    if options.first:
        found = f"The first that passes is {build.first}" if build.first else "No cell passed"
        has_errors = any(run.status == "error" for run in build.attempts)
        say(found + (", but some couldn't be tried." if has_errors else "."))
        passed = [cell_id for cell_id in passed if cell_id == build.first]
    print(f"Results: {build.results_file}")
    at_hand = [cell_id for cell_id in passed if cell_id not in build.dropped]
    if at_hand:
        print(f"Try one: docker run --rm -it {build.device.docker_flags}{result.image_name}:{at_hand[0]}")


def _show_tally(build: BuildSummary) -> None:
    statuses = [cell.status for cell in build.cells]
    if set(statuses) <= {"rejected"}:
        say(f"{tally(statuses)} There is nothing to build.")
    elif build.reused:
        say(f"{tally(statuses)} Kept {plural(build.reused, 'run')} from before (--rerun repeats).")
    else:
        say(tally(statuses))


def _show_levels(build: BuildSummary) -> None:
    """Say where cells were certified, and why any that passed were not."""
    from envbuild.cli.runs import why_uncertified

    certified = [run for cell in build.cells if cell.status == "certified" for run in cell.passes("certified")]
    if certified:
        say(f"Certified on {'; '.join(dict.fromkeys(map(where, certified)))}.")
    verified = [cell for cell in build.cells if cell.status == "verified"]
    if verified or (build.attempts and not certified):
        why = why_uncertified(build.device, build.dataset, [run for cell in verified for run in cell.runs])
        start = f"{plural(len(verified), 'cell')} fell short of certified" if certified else "Nothing was certified"
        say(f"{start}: {why if verified and why else 'no cell passed on a GPU'}.")


def _show_caveats(cells: Sequence[CellResult]) -> None:
    """Name the passes that no longer count, and the checks for which a stand-in ran."""
    stand_ins: dict[str, dict[str, str]] = {}
    for cell in cells:
        if cell.status != "rejected":
            for note in outdated_notes(cell.runs, cell.outdated_runs):
                say(f"{cell.id}: {note}")
        if cell.status in ("certified", "verified"):
            for run in cell.runs:
                stand_ins.setdefault(f"{cell.framework} {cell.version}", {}).update(run.stand_ins)
    for release, checks in stand_ins.items():
        if checks:
            say(f"{release} ran a stand-in for {', '.join(checks)}; the results say which.")
