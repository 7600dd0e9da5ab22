"""conda-forge, where each image's Python comes from, through py-rattler."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import os
import re
import tempfile
from collections.abc import Mapping
from pathlib import Path

import rattler
from rattler import exceptions, package_streaming

from envbuild.errors import BuildError, MachineError
from envbuild.files import MOST_UNPACKED, cache_dir, config_home, human_size
from envbuild.lock.file import CONDA, LockedFile
from envbuild.versions import Ver, dotted


class NoPythonError(Exception):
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


def file_url(file: LockedFile) -> str:
    return f"{channel_url()}/{file.subdir}/{file.filename}"


@functools.cache
def _gateway() -> rattler.Gateway:
    return rattler.Gateway(cache_dir=cache_dir() / "repodata", client=rattler.Client.default_client())


def solve_python(python: Ver, glibc: Ver) -> list[LockedFile]:
    machine = [
        rattler.GenericVirtualPackage(rattler.PackageName(name), rattler.Version(version), rattler.BuildString("0"))
        for name, version in (("__glibc", dotted(glibc)), ("__linux", "4.18"), ("__unix", "0"))
    ]
    # Free-threaded builds end in "t" and can't load ordinary wheels.
    spec = f"python {dotted(python)}.* " + (f"*_cp3{python[1]}" if python >= (3, 13) else "*_cpython")
    solving = rattler.solve([channel_url()], [spec], _gateway(), ["linux-64", "noarch"], virtual_packages=machine)
    try:
        records = asyncio.run(solving)
    except exceptions.SolverError as error:
        raise NoPythonError(f"conda-forge has no Python {dotted(python)} for glibc {dotted(glibc)}") from error
    except (exceptions.GatewayError, exceptions.InvalidChannelError, exceptions.FetchRepoDataError) as error:
        raise MachineError("can't read conda-forge", str(error), "check the network and your conda settings") from error
    if not all(re.fullmatch(r"[0-9.]+", str(it.version)) for it in records if it.name.normalized == "python"):
        raise NoPythonError(f"conda-forge has only a pre-release of Python {dotted(python)}")
    return [_locked(record) for record in records]


def _locked(record: rattler.RepoDataRecord) -> LockedFile:
    if record.sha256 is None or record.size is None:
        raise MachineError(f"the conda channel lists no sha256 for {record.file_name}")
    return LockedFile(
        filename=record.file_name,
        name=record.name.normalized,
        version=str(record.version),
        index=CONDA,
        size=record.size,
        sha256=record.sha256.hex(),
        subdir=record.subdir,
    )


async def _check_size(path: Path) -> None:
    archive, total = await package_streaming.PackageArchive.from_path(path), 0
    for section in ("info", "pkg"):
        async for entry in archive.stream(section):
            if (total := total + entry.size) > MOST_UNPACKED:
                raise BuildError(f"{path.name} unpacks to more than the limit of {human_size(MOST_UNPACKED)}")


def install(files: Mapping[LockedFile, Path], folder: Path, prefix: str) -> None:
    """Install downloaded packages into `folder`, patched to run from `prefix`."""
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        records = []
        try:
            for file, path in files.items():
                archive, unpacked = Path(scratch, file.filename), Path(scratch, f"{file.name}.d")
                archive.symlink_to(path)
                asyncio.run(_check_size(archive))
                package_streaming.extract(archive, unpacked)
                package = rattler.PackageRecord.from_index_json(
                    unpacked / "info" / "index.json", file.size, file.sha256
                )
                records.append(
                    rattler.RepoDataRecord(package, file.filename, archive.as_uri(), archive.parent.as_uri())
                )
            installing = rattler.install(
                records,
                folder,
                cache_dir=Path(scratch, "packages"),
                platform=rattler.Subdir("linux-64"),
                execute_link_scripts=False,
                show_progress=False,
                alternative_target_prefix=prefix,
            )
            asyncio.run(installing)
        except (exceptions.ExtractError, exceptions.InstallerError, exceptions.IoError, OSError) as error:
            of_the_host = getattr(error, "errno", None) or re.search("No space left|quota", str(error))
            kind = MachineError if of_the_host else BuildError
            raise kind("can't install Python's conda packages", str(error)) from error
