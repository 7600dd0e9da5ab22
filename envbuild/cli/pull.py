"""The commands of those who use published images: pull and verify."""

from __future__ import annotations

import contextlib
import sys
from typing import TYPE_CHECKING, Annotated

from envbuild.cli import options as shared
from envbuild.cli.options import LevelChoice, flag, text
from envbuild.cli.output import emit, say
from envbuild.errors import EnvbuildError, MachineError, printable

if TYPE_CHECKING:
    from envbuild.catalog.model import Framework
    from envbuild.release.choose import Search
    from envbuild.release.repository import Published, Repository
    from envbuild.solver.model import Target

PublicKey = Annotated[str | None, text("--key", "KEY", "Accept only what this public cosign key has signed.")]
_SIGNATURES = {
    "checked": "signed, and the signature was checked",
    "unchecked": "there is one, but it was not checked: --key does that",
    "none": "not signed, so anyone who can push here could have written it",
}


def pull(
    repository: shared.Repo,
    framework: Annotated[str | None, text("--framework", "SPEC", "Such as torch or 'torch<2.9'.")] = None,
    cuda: Annotated[str | None, text("--cuda", "VERSION", "Such as 12 or 12.8.")] = None,
    cudnn: Annotated[str | None, text("--cudnn", "VERSION", "Such as 9.10.")] = None,
    python: Annotated[str | None, text("--python", "VERSION", "Such as 3.12.")] = None,
    only: shared.Only = None,
    gpu: shared.GpuName = None,
    driver: shared.Driver = None,
    level: shared.LevelOption = LevelChoice.certified,
    key: PublicKey = None,
    listing: Annotated[bool, flag("--list", "Show what is there, and pull nothing.")] = False,
    dry_run: Annotated[bool, flag("--dry-run", "Choose and check, and pull nothing.")] = False,
    json: shared.Json = False,
) -> None:
    """Pull the newest certified image that this host, or the one described, can run."""
    from envbuild import host
    from envbuild.cli.check import read_target
    from envbuild.release.choose import Machine, Search
    from envbuild.release.repository import Repository
    from envbuild.solver.selector import Selector

    typed, reader = {"framework": framework, "cuda": cuda, "cudnn": cudnn, "python": python}, shared.Reader()
    source = Repository(repository, key)
    recipes = _recipes_in(source, framework) if framework else []
    for axis, value in typed.items():
        reader.read(axis, value, lambda it, axis=axis: Selector.parse({axis: it}, recipes=recipes))  # type: ignore[misc]
    target = read_target(reader, gpu, driver)
    reader.finish()
    if target is None and not listing and host.has_gpu():
        target = host.this_machine()

    search = Search(source, level.value, Selector.parse(typed, recipes=recipes), Machine(target), only or ())
    if listing:
        _list(search, json)
        return
    chosen = search.best()
    for tag, refusal in search.refused.items():
        print(printable(f"Passed over {tag}: {refusal}"), file=sys.stderr)
    flags = "--gpus all " if target or level == LevelChoice.certified else ""
    if not dry_run:
        flags = _download(chosen) or flags
    flags *= bool(chosen.row.cuda)
    line = (
        f'docker run --rm -it {flags}--user "$(id -u):$(id -g)" --shm-size 8g -v "$PWD:/workspace" {chosen.reference}'
    )
    tested = _tested_on(chosen, target)
    if json:
        passed_over = {tag: str(refusal) for tag, refusal in search.refused.items()}
        emit({**chosen.json(), "pulled": not dry_run, "gpu_tested": tested, "run": line, "passed_over": passed_over})
        return
    _show(chosen)
    if target and target.gpu:
        answer = "was itself tested" if tested else "was not itself tested; the solver says that it can run this image"
        say(f"the {target.gpu.name} {answer}", "        GPU: ")
    else:
        say("none was named and this host shows none, so the image is for no GPU in particular", "        GPU: ")
    print(f"\n{line}")


def _recipes_in(source: Repository, typed: str) -> list[Framework]:
    """The repository is asked only about a name that envbuild doesn't know."""
    from envbuild.catalog import frameworks
    from envbuild.catalog.model import unread_recipe
    from envbuild.records import LEVELS
    from envbuild.solver.spec import parse_framework

    with contextlib.suppress(ValueError):
        parse_framework(typed)
        return []
    names = {listed.framework for level in LEVELS for listed in source.listing(level)}
    return list(map(unread_recipe, sorted(names - set(frameworks()))))


def _download(chosen: Published) -> str:
    """Returns the flags with which this engine gives a container its GPUs, if it has any."""
    from envbuild.device import choose_device
    from envbuild.engine import Engine
    from envbuild.progress import Progress

    engine = Engine()
    with Progress() as progress, progress.step(f"pull {chosen.row.id}"):
        engine.pull(chosen.reference)
    engine.tag(engine.existing(chosen.reference).id, f"{chosen.repository}:{chosen.tag}")
    with contextlib.suppress(MachineError):
        return choose_device(engine, "auto", None).docker_flags
    return ""


def _tested_on(published: Published, target: Target | None) -> bool:
    from envbuild.records import is_model

    gpu = target.gpu if target else None
    return gpu is not None and any(is_model(run, gpu.name) for run in published.row.passes(published.level) if run.gpu)


def _places(published: Published) -> str:
    from envbuild.report import where

    return "; ".join(dict.fromkeys(map(where, published.row.passes(published.level))))


def _show(published: Published) -> None:
    say(f"{published.repository}:{published.tag}", f"{published.level}: ", "green")
    say(published.manifest.digest, "     digest: ")
    say(_places(published), "  passed on: ")
    if untested := published.row.untested(published.level):
        say("; ".join(untested), " not yet on: ")
    if stand_ins := dict.fromkeys(name for run in published.row.passes(published.level) for name in run.stand_ins):
        say(", ".join(stand_ins), "  stand-ins: ")
    say(_SIGNATURES[published.signature], "  signature: ")


def _list(search: Search, json: bool) -> None:
    found = list(search.fitting())
    if not found and not search.refused:
        raise search.nothing_fits()
    if json:
        refused = {tag: str(refusal) for tag, refusal in search.refused.items()}
        emit({"images": [published.json() for published in found], "refused": refused})
        return
    for published in found:
        print(published.tag)
        say(f"{_places(published)} (signature: {published.signature})", "  passed on ")
    for tag, refusal in search.refused.items():
        print(tag)
        say(str(refusal), "  refused: ", "red")


def verify(
    reference: shared.Ref,
    level: shared.LevelOption = LevelChoice.certified,
    key: PublicKey = None,
    json: shared.Json = False,
) -> None:
    """Check a published image against its certificate, without pulling it."""
    from envbuild.release.certificate import RefusedError
    from envbuild.release.repository import Repository
    from envbuild.release.tags import level_of

    image = shared.read_image(reference)
    claimed = level_of(image.tag) if image.tag else level.value
    try:
        if claimed == "verified" and level == LevelChoice.certified:
            raise RefusedError("it is only verified, not certified", hint="--level verified accepts that")
        published = Repository(image.name, key).examine(image.digest or image.tag, claimed)
    except RefusedError as refusal:
        raise EnvbuildError(f"{reference} is refused: {refusal.what}", refusal.why, refusal.hint) from None
    if json:
        emit(published.json())
    else:
        _show(published)
