"""What `matrix --build` prints: what it did, or with --dry-run what it would do."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from envbuild.cli.grid import show_grid
from envbuild.cli.output import plural, say
from envbuild.cli.release import show_published
from envbuild.cli.runs import show_trouble, why_uncertified
from envbuild.files import human_size
from envbuild.pipeline import Options, Summary
from envbuild.report import outdated_notes, tally, where
from envbuild.workspace import Workspace


def show_forecast(plan: Mapping[str, Any]) -> None:
    cells = plan["cells"]
    rows = [("", "download", "build", "run")]
    for cell in cells:
        download = human_size(cell["download_bytes"]) if cell["download_bytes"] else "-"
        build = human_size(cell["build_bytes"]) if cell["build"] else "-"
        rows.append((cell["id"], download, build, "yes" if cell["run"] else "-"))
    width = max(len(row[0]) for row in rows)
    for name, *figures in rows if cells else ():
        print(name.ljust(width) + "".join(figure.rjust(10) for figure in figures))
    builds, runs = (sum(cell[key] for cell in cells) for key in ("build", "run"))
    print()
    say(
        f"Would download {human_size(plan['download_bytes'])}, build {plural(builds, 'image')} from about "
        f"{human_size(plan['build_bytes'])} of new layers, and run the suite in {runs}."
    )
    if builds:
        batches = f" at a time, in {len(plan['batches'])} batches" * (len(plan["batches"]) > 1)
        say(f"That takes about {human_size(plan['disk_bytes'])} of disk{batches}.")
    if plan["obstacle"]:
        say(plan["obstacle"], "It would stop: ", "red")


def show_summary(workspace: Workspace, options: Options, summary: Summary) -> None:
    outcomes = summary.outcomes
    print()
    show_grid(outcomes, workspace.project.context.targets)
    for outcome in outcomes:
        for run in outcome.runs:
            if run.status in ("failed", "error"):
                show_trouble(outcome.cell.id, run)
    reused = f" Kept {plural(summary.reused, 'run')} from before (--rerun repeats)." if summary.reused else ""
    say(tally([it.status for it in outcomes]) + (reused if workspace.allowed else " There is nothing to build."))
    if not options.smoke:
        say(f"{plural(sum(bool(it.image) for it in outcomes), 'image')} built, and none tested.")
    certified = [run for it in outcomes if it.status == "certified" for run in it.runs if run.status == "certified"]
    if certified:
        say(f"Certified on {'; '.join(dict.fromkeys(map(where, certified)))}.")
    verified = [it for it in outcomes if it.status == "verified"]
    if options.smoke and (verified or (summary.attempts and not certified)):
        why = why_uncertified(summary.device, summary.dataset, [run for it in verified for run in it.runs])
        start = f"{plural(len(verified), 'cell')} fell short of certified" if certified else "Nothing was certified"
        say(f"{start}: {why if verified and why else 'no cell passed on a GPU'}.")
    for outcome in outcomes:
        for note in outdated_notes(outcome.runs, outcome.outdated_runs) if outcome.status != "rejected" else ():
            say(f"{outcome.cell.id}: {note}")
    passed = [it for it in outcomes if it.status in ("certified", "verified")]
    stand_ins: dict[str, dict[str, str]] = {}
    for outcome in passed:
        for run in outcome.runs:
            stand_ins.setdefault(f"{outcome.cell.framework} {outcome.cell.version}", {}).update(run.stand_ins)
    for name, checks in stand_ins.items():
        if checks:
            say(f"{name} ran a stand-in for {', '.join(checks)}; the results say which.")
    if staged := [it.staged.partition("@")[0] for it in outcomes if it.staged]:
        say(f"{', '.join(dict.fromkeys(staged))} holds {plural(len(staged), 'staged image')}.")
    if summary.dropped:
        say(f"{plural(len(summary.dropped), 'image')} dropped from the engine, to keep to the budget.")
    if options.publish:
        print()
        show_published(summary.published, options.level, bool(options.key))
    if options.first:
        unsure = any(run.status == "error" for run in summary.attempts)
        found = f"The first that passes is {summary.first.id}" if summary.first else "No cell passed"
        say(found + (", but some couldn't be tried." if unsure else "."))
        passed = [it for it in passed if summary.first and it.cell.id == summary.first.id]
    print(f"Results: {summary.results}")
    if passed := [it for it in passed if it.cell.id not in summary.dropped]:
        image = f"{workspace.project.image_name}:{passed[0].cell.id}"
        print(f"Try one: docker run --rm -it {summary.device.docker_flags}{image}")
