"""A client for conda-forge, where each image's Python, compilers and older CUDA come from.

It finds the user's mirror of the channel and solves for packages, both through py-rattler.
"""

from __future__ import annotations

import asyncio
import contextlib
import datetime
import functools
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import rattler
from rattler import exceptions

from envbuild.catalog.model import CONDA
from envbuild.catalog.platform import Platform
from envbuild.errors import InputError, MachineError
from envbuild.net.conda_question import CondaPackage, CondaQuestion, UnsolvableError, python_spec
from envbuild.util.cache import cache_dir
from envbuild.util.files import config_home
from envbuild.util.versions import Ver, dotted

_ASSUMED_KERNEL = "4.18"
_LONGEST_REPORT = 500  # in characters
_CHANNEL_ERRORS = (exceptions.GatewayError, exceptions.InvalidChannelError, exceptions.FetchRepoDataError)


# Finding the channel


@functools.cache
def channel_url() -> str:
    """Return the address of conda-forge, or of the mirror that the user's conda, mamba or pixi settings name."""
    default = str(rattler.Channel(CONDA).base_url).rstrip("/")
    return _mirror_in_environment() or _mirror_in_condarc_files() or _mirror_in_pixi_settings(default) or default


def file_url(subdir: str | None, filename: str) -> str:
    """Return a package's address on the user's channel."""
    return f"{channel_url()}/{subdir}/{filename}"


def _mirror_in_environment() -> str | None:
    alias = os.environ.get("CONDA_CHANNEL_ALIAS") or os.environ.get("MAMBA_CHANNEL_ALIAS")
    return _channel_under(alias) if alias else None


def _mirror_in_condarc_files() -> str | None:
    """Return the mirror in the first of conda's and mamba's settings files that names one."""
    paths = [
        Path.home() / ".mambarc",
        Path.home() / ".condarc",
        config_home() / "conda" / ".condarc",
        Path("/etc/conda/.condarc"),
        Path("/etc/conda/condarc"),
    ]
    if chosen_path := os.environ.get("CONDARC"):
        paths.insert(0, Path(chosen_path))
    for path in paths:
        with contextlib.suppress(OSError, UnicodeError):
            text = os.path.expandvars(path.read_text(encoding="utf-8"))
            if mirror := mirror_in_condarc(text):
                return mirror
    return None


def mirror_in_condarc(text: str) -> str | None:
    """Return the mirror of conda-forge that a .condarc names, or None if it names none or is malformed."""
    import yaml

    try:
        settings = yaml.safe_load(text)
        channels = settings.get("channels") or ()
        mirrors: list[str] = [channel.rstrip("/") for channel in channels if re.search(rf"://.*/{CONDA}/?$", channel)]
        custom_channels = settings.get("custom_channels") or {}
        server = custom_channels.get(CONDA) or settings.get("channel_alias")
    except (yaml.YAMLError, AttributeError, TypeError):
        return None
    if mirrors:
        return mirrors[0]
    return _channel_under(server) if server else None


def _mirror_in_pixi_settings(default_url: str) -> str | None:
    with contextlib.suppress(exceptions.ConfigError):
        for original, mirrors in rattler.Config.load_from_default_locations("pixi").mirrors.items():
            if str(original).rstrip("/") == default_url and mirrors:
                return str(mirrors[0]).rstrip("/")
    return None


def _channel_under(server_url: str) -> str:
    return f"{server_url.rstrip('/')}/{CONDA}"


# Solving


def solve_python(python: Ver, glibc: Ver, platform: Platform) -> list[CondaPackage]:
    """Return a final release of this Python with its dependencies. Raises UnsolvableError if there is none."""
    try:
        packages = solve(CondaQuestion([python_spec(python)], glibc, platform=platform))
    except UnsolvableError as error:
        raise UnsolvableError(f"conda-forge has no Python {dotted(python)} for glibc {dotted(glibc)}") from error
    for package in packages:
        if package.name == "python" and not re.fullmatch(r"[0-9.]+", package.version):
            raise UnsolvableError(f"conda-forge has only a pre-release of Python {dotted(python)}")
    return packages


def solve(question: CondaQuestion, preferred: Sequence[CondaPackage] = ()) -> list[CondaPackage]:
    """Return the packages that answer a question, keeping to the preferred ones wherever they fit.

    Raises UnsolvableError if there is no answer, and MachineError if the channel can't be read.
    """
    try:
        records = asyncio.run(_solve_records(question, preferred))
    except exceptions.SolverError as error:
        raise UnsolvableError(_on_one_line(str(error))) from error
    except _CHANNEL_ERRORS as error:
        raise MachineError("can't read conda-forge", str(error), "check the network and your conda settings") from error
    return [_package_of(record) for record in records]


def newest_releases(specs: Sequence[str], day: datetime.date, platform: Platform) -> dict[str, str]:
    """Return the newest release that the channel had on a day for each of these specs, if it had any."""

    async def listings() -> list[list[rattler.RepoDataRecord]]:
        subdirs: list[Any] = [platform.conda_subdir, "noarch"]
        return await _gateway(cache_dir()).query(
            [channel_url()], subdirs, list(map(_parse_spec, specs)), recursive=False
        )

    try:
        records = [record for listing in asyncio.run(listings()) for record in listing]
    except _CHANNEL_ERRORS as error:
        raise MachineError("can't read conda-forge", str(error), "check the network and your conda settings") from error
    in_time = [record for record in records if record.timestamp and record.timestamp.date() <= day]
    return {
        record.name.normalized: str(record.version) for record in sorted(in_time, key=lambda record: record.version)
    }


async def _solve_records(question: CondaQuestion, preferred: Sequence[CondaPackage]) -> list[rattler.RepoDataRecord]:
    specs = [_parse_spec(text) for text in question.specs]
    constraints = [_parse_spec(text) for text in question.constraints]
    gateway = _gateway(cache_dir())
    sources: list[Any] = [_ChannelWithout(question.omitted) if question.omitted else channel_url()]
    subdirs: list[Any] = [question.platform.conda_subdir, "noarch"]

    preferred_records = []
    if preferred:
        filenames = {package.filename for package in preferred}
        names = [package.name for package in preferred]
        for records in await gateway.query(sources, subdirs, names, recursive=False):
            preferred_records += [record for record in records if record.file_name in filenames]

    machine = _virtual_packages(question)
    return await rattler.solve(
        sources, specs, gateway, subdirs, preferred_records, virtual_packages=machine, constraints=constraints
    )


@functools.cache
def _gateway(cache: Path) -> rattler.Gateway:
    """Return the reader of the channel's listings. It is shared, because it keeps in memory what it has read."""
    return rattler.Gateway(cache_dir=cache / "repodata", client=rattler.Client.default_client())


def _virtual_packages(question: CondaQuestion) -> list[rattler.GenericVirtualPackage]:
    """Describe to the solver the machine that the image will run on, so that this one has no say in the answer."""
    versions = {"__glibc": dotted(question.glibc), "__linux": _ASSUMED_KERNEL, "__unix": "0", "__cuda": question.cuda}
    return [
        rattler.GenericVirtualPackage(rattler.PackageName(name), rattler.Version(version), rattler.BuildString("0"))
        for name, version in versions.items()
        if version
    ]


class _ChannelWithout:
    """A source of records for rattler: the channel, as it would be if no package depended on the omitted ones."""

    def __init__(self, omitted: Sequence[str]) -> None:
        self._gateway = _gateway(cache_dir())
        self._omitted = {name.lower() for name in omitted}

    def package_names(self, platform: rattler.Subdir) -> list[str]:
        """Return no names. Rattler asks for them only to match a pattern of names."""
        return []

    async def fetch_package_records(
        self, platform: rattler.Subdir, name: rattler.PackageName
    ) -> list[rattler.RepoDataRecord]:
        """Return the channel's records of one package, with the omitted ones taken out of their dependencies."""
        listings = await self._gateway.query([channel_url()], [platform], [name.normalized], recursive=False)
        records = [record for listing in listings for record in listing]
        for record in records:
            record.depends = [spec for spec in record.depends if _name_in_spec(spec) not in self._omitted]
        return records


def _name_in_spec(spec: str) -> str:
    return re.split(r"[^\w.-]", spec)[0]


def _parse_spec(text: str) -> rattler.MatchSpec:
    """Parse a spec, which may be in the form "name=version=build" that `conda env export` writes."""
    with_spaces = re.sub(r"^([\w.-]+)=([^=<>, ]+)=([^=<>, ]+)$", r"\1 \2 \3", text)
    try:
        return rattler.MatchSpec(with_spaces)
    except exceptions.InvalidMatchSpecError as error:
        raise InputError(f"{text!r} is not a conda package", str(error), 'write it like "ffmpeg=7"') from None


def _on_one_line(report: str) -> str:
    """Return the solver's tree of causes on one line, cut after a whole word if it is long."""
    without_drawing = re.sub(r"[│├└─]|\([A-Z]\)|Cannot solve the request because of:", " ", report)
    line = " ".join(without_drawing.split())
    if len(line) <= _LONGEST_REPORT:
        return line
    whole_words, _, _cut_word = line[:_LONGEST_REPORT].rpartition(" ")
    return f"{whole_words} ..."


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
