"""The package indexes that the user has given to pip, in its settings files and its environment variables."""

from __future__ import annotations

import configparser
import os
import sys
from dataclasses import dataclass
from pathlib import Path

from envbuild.errors import InputError
from envbuild.util.files import config_home

_KEYS = ("index-url", "extra-index-url", "find-links", "no-index")


@dataclass(frozen=True)
class PipSettings:
    """The addresses are as pip would use them, logins included."""

    index_url: str | None
    extra_index_urls: tuple[str, ...]
    find_links: tuple[str, ...]
    no_index: bool


def read_pip_settings() -> PipSettings:
    """Return what `pip install` would use. A variable beats a file, and [install] beats [global]."""
    sections: dict[str, dict[str, str]] = {"global": {}, "install": {}}
    for path in _settings_files():
        parser = configparser.RawConfigParser()
        try:
            parser.read(path, encoding="utf-8-sig")
        except (configparser.Error, UnicodeError) as error:
            # The parser's own message quotes the line, which may hold a password.
            hint = "mend it, or set PIP_CONFIG_FILE=/dev/null to do without pip's settings files"
            raise InputError(f"pip's settings in {path} can't be read", type(error).__name__, hint) from None
        for name in sections.keys() & parser.sections():
            sections[name] |= {key.removeprefix("--").replace("_", "-"): value for key, value in parser.items(name)}
    variables = {key: os.environ.get("PIP_" + key.upper().replace("-", "_"), "") for key in _KEYS}
    settings = {key: value for layer in (*sections.values(), variables) for key, value in layer.items() if value}

    def addresses(key: str) -> tuple[str, ...]:
        return tuple(map(_address, settings.get(key, "").split()))

    return PipSettings(
        index_url=next(iter(addresses("index-url")), None),
        extra_index_urls=addresses("extra-index-url"),
        find_links=addresses("find-links"),
        no_index=settings.get("no-index", "").lower() in ("1", "y", "yes", "t", "true", "on"),
    )


def _settings_files() -> list[Path]:
    """List pip's settings files in the order in which it reads them. A later one wins."""
    named = os.environ.get("PIP_CONFIG_FILE")
    if named == os.devnull:
        return []
    shared_folders = (os.environ.get("XDG_CONFIG_DIRS") or "/etc/xdg").split(os.pathsep)
    paths = [*(Path(folder, "pip/pip.conf") for folder in shared_folders), Path("/etc/pip.conf")]
    if not (named and os.path.exists(named)):
        paths += [Path.home() / ".pip/pip.conf", config_home() / "pip/pip.conf"]
        paths.append(Path.home() / "Library/Application Support/pip/pip.conf")
    # envbuild may be installed apart from the environment that the user works in.
    environments = filter(None, [sys.prefix, os.environ.get("CONDA_PREFIX"), os.environ.get("VIRTUAL_ENV")])
    paths += [Path(environment, "pip.conf") for environment in environments]
    return [*paths, Path(named)] if named else paths


def _address(place: str) -> str:
    return place.rstrip("/") if "://" in place else Path(place).expanduser().absolute().as_uri()
