"""conda-forge, where each image's Python, compilers and older CUDA come from, through py-rattler."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import os
import re
import tarfile
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import rattler
from rattler import exceptions, package_streaming

from envbuild.catalog.model import CONDA
from envbuild.catalog.platform import AMD64, Platform
from envbuild.errors import BuildError, InputError, MachineError
from envbuild.util.cache import cache_dir
from envbuild.util.files import MOST_IN_MEMORY, MOST_UNPACKED, config_home, human_size
from envbuild.util.versions import Ver, dotted

_INDEX = "info/index.json"


@dataclass(frozen=True)
class CondaPackage:
    """One file of the channel."""

    filename: str
    name: str
    version: str
    size: int
    sha256: str
    subdir: str | None


class UnsolvableError(Exception):
    pass


@functools.cache
def channel_url() -> str:
    """conda-forge, or the mirror that the user's conda, mamba or pixi settings name."""
    default = str(rattler.Channel(CONDA).base_url).rstrip("/")
    if alias := os.environ.get("CONDA_CHANNEL_ALIAS") or os.environ.get("MAMBA_CHANNEL_ALIAS"):
        return f"{alias.rstrip('/')}/{CONDA}"
    home = Path.home()
    paths = [os.environ.get("CONDARC"), home / ".mambarc", home / ".condarc", config_home() / "conda" / ".condarc"]
    for path in filter(None, [*paths, "/etc/conda/.condarc", "/etc/conda/condarc"]):
        with contextlib.suppress(OSError, UnicodeError):
            if mirror := mirror_in_condarc(os.path.expandvars(Path(path).read_text(encoding="utf-8"))):
                return mirror
    with contextlib.suppress(exceptions.ConfigError):
        for original, mirrors in rattler.Config.load_from_default_locations("pixi").mirrors.items():
            if str(original).rstrip("/") == default and mirrors:
                return str(mirrors[0]).rstrip("/")
    return default


def mirror_in_condarc(text: str) -> str | None:
    import yaml

    try:
        settings = yaml.safe_load(text)
        named = [it.rstrip("/") for it in settings.get("channels") or () if re.search(rf"://.*/{CONDA}/?$", it)]
        parent = (settings.get("custom_channels") or {}).get(CONDA) or settings.get("channel_alias")
    except (yaml.YAMLError, AttributeError, TypeError):
        return None
    return named[0] if named else f"{parent.rstrip('/')}/{CONDA}" if parent else None


def file_url(subdir: str | None, filename: str) -> str:
    """Return a package's address on the user's channel."""
    return f"{channel_url()}/{subdir}/{filename}"


@functools.cache
def _gateway(cache: Path) -> rattler.Gateway:
    return rattler.Gateway(cache_dir=cache / "repodata", client=rattler.Client.default_client())


@dataclass(frozen=True)
class CondaQuestion:
    specs: Sequence[str]
    glibc: Ver
    constraints: Sequence[str] = ()
    omitted: Sequence[str] = ()  # packages that nothing is taken to depend on
    cuda: str = ""
    platform: Platform = AMD64


class _Without:
    """The channel, as it would be if no package depended on the omitted ones."""

    def __init__(self, omitted: Sequence[str]) -> None:
        self._gateway = _gateway(cache_dir())
        self._omitted = {name.lower() for name in omitted}

    def package_names(self, platform: rattler.Subdir) -> list[str]:
        return []  # asked only for a pattern of names

    async def fetch_package_records(
        self, platform: rattler.Subdir, name: rattler.PackageName
    ) -> list[rattler.RepoDataRecord]:
        listed = await self._gateway.query([channel_url()], [platform], [name.normalized], recursive=False)
        records = [record for records in listed for record in records]
        for record in records:
            record.depends = [it for it in record.depends if re.split(r"[^\w.-]", it)[0] not in self._omitted]
        return records


def python_spec(python: Ver) -> str:
    """Free-threaded builds end in "t" and can't load ordinary wheels."""
    return f"python {dotted(python)}.* " + (f"*_cp3{python[1]}" if python >= (3, 13) else "*_cpython")


def solve_python(python: Ver, glibc: Ver, platform: Platform) -> list[CondaPackage]:
    try:
        files = solve(CondaQuestion([python_spec(python)], glibc, platform=platform))
    except UnsolvableError as error:
        raise UnsolvableError(f"conda-forge has no Python {dotted(python)} for glibc {dotted(glibc)}") from error
    if not all(re.fullmatch(r"[0-9.]+", file.version) for file in files if file.name == "python"):
        raise UnsolvableError(f"conda-forge has only a pre-release of Python {dotted(python)}")
    return files


def solve(question: CondaQuestion, preferred: Sequence[CondaPackage] = ()) -> list[CondaPackage]:
    given = {"__glibc": dotted(question.glibc), "__linux": "4.18", "__unix": "0", "__cuda": question.cuda}
    machine = [
        rattler.GenericVirtualPackage(rattler.PackageName(name), rattler.Version(version), rattler.BuildString("0"))
        for name, version in given.items()
        if version
    ]
    specs, constraints = list(map(_spec, question.specs)), list(map(_spec, question.constraints))

    subdirs: list[Any] = [question.platform.conda_subdir, "noarch"]

    async def solving() -> list[rattler.RepoDataRecord]:
        sources: list[Any] = [_Without(question.omitted) if question.omitted else channel_url()]
        filenames = {file.filename for file in preferred}
        names = [file.name for file in preferred]
        listed = await _gateway(cache_dir()).query(sources, subdirs, names, recursive=False) if preferred else []
        kept = [record for records in listed for record in records if record.file_name in filenames]
        return await rattler.solve(
            sources, specs, _gateway(cache_dir()), subdirs, kept, virtual_packages=machine, constraints=constraints
        )

    try:
        return [_package_of(record) for record in asyncio.run(solving())]
    except exceptions.SolverError as error:
        raise UnsolvableError(_plainly(str(error))) from error
    except (exceptions.GatewayError, exceptions.InvalidChannelError, exceptions.FetchRepoDataError) as error:
        raise MachineError("can't read conda-forge", str(error), "check the network and your conda settings") from error


def _spec(text: str) -> rattler.MatchSpec:
    try:
        return rattler.MatchSpec(re.sub(r"^([\w.-]+)=([^=<>, ]+)=([^=<>, ]+)$", r"\1 \2 \3", text))
    except exceptions.InvalidMatchSpecError as error:
        raise InputError(f"{text!r} is not a conda package", str(error), 'write it like "ffmpeg=7"') from None


def _plainly(report: str) -> str:
    """The solver's tree of causes on one line."""
    text = " ".join(re.sub(r"[│├└─]|\([A-Z]\)|Cannot solve the request because of:", " ", report).split())
    return text if len(text) <= 500 else f"{text[:500].rpartition(' ')[0]} ..."


def _package_of(record: rattler.RepoDataRecord) -> CondaPackage:
    if record.sha256 is None or record.size is None:
        raise MachineError(f"the conda channel lists no sha256 for {record.file_name}")
    return CondaPackage(
        filename=record.file_name,
        name=record.name.normalized,
        version=str(record.version),
        size=record.size,
        sha256=record.sha256.hex(),
        subdir=record.subdir,
    )


async def _index_of(path: Path) -> bytes:
    """Its index.json, once it is known not to unpack to too much."""
    total, index = 0, b""

    def count(size: int) -> None:
        nonlocal total
        if (total := total + size) > MOST_UNPACKED:
            raise BuildError(f"{path.name} unpacks to more than the limit of {human_size(MOST_UNPACKED)}")

    if path.name.endswith(".tar.bz2"):  # slow to inflate, and rattler would do that once for each section
        with tarfile.open(path, "r:bz2") as tar:
            for member in tar:
                count(member.size)
                if member.name == _INDEX and (file := tar.extractfile(member)):
                    index = file.read(MOST_IN_MEMORY)
        return index
    archive = await package_streaming.PackageArchive.from_path(path)
    for section in ("info", "pkg"):
        async for entry in archive.stream(section):
            count(entry.size)
            if entry.name == _INDEX and entry.size < MOST_IN_MEMORY:
                index = await entry.read()
    return index


def install(files: Mapping[CondaPackage, Path], folder: Path, prefix: str, platform: Platform) -> None:
    """Install downloaded packages into `folder`, patched to run from `prefix`."""
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        records = []
        try:
            for file, path in files.items():
                archive, index = Path(scratch, file.filename), Path(scratch, f"{file.name}.json")
                archive.symlink_to(path)
                index.write_bytes(asyncio.run(_index_of(archive)))
                package = rattler.PackageRecord.from_index_json(index, file.size, file.sha256)
                records.append(
                    rattler.RepoDataRecord(package, file.filename, archive.as_uri(), archive.parent.as_uri())
                )
            installing = rattler.install(
                records,
                folder,
                cache_dir=Path(scratch, "packages"),
                platform=rattler.Subdir(platform.conda_subdir),
                execute_link_scripts=False,
                show_progress=False,
                alternative_target_prefix=prefix,
            )
            asyncio.run(installing)
        except (
            exceptions.ExtractError,
            exceptions.InstallerError,
            exceptions.IoError,
            tarfile.TarError,
            EOFError,
            OSError,
        ) as error:
            of_the_host = getattr(error, "errno", None) or re.search("No space left|quota", str(error))
            kind = MachineError if of_the_host else BuildError
            raise kind("can't install the conda packages", str(error)) from error
