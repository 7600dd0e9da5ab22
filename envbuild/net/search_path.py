"""The order in which package indexes are searched, from the settings of uv, of the project and of pip."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from envbuild.net.pip_settings import PipSettings
from envbuild.solver.demands import PackageIndex


@dataclass(frozen=True)
class SearchPath:
    """A package comes from the first of the `extras` that has it, and otherwise from the `default`."""

    extras: tuple[PackageIndex, ...]
    default: PackageIndex | None  # None under pip's no-index
    added: tuple[PackageIndex, ...] = ()  # those of the above that uv's own settings lack

    @property
    def indexes(self) -> tuple[PackageIndex, ...]:
        """Every index, in the order of the search."""
        return (*self.extras, self.default) if self.default else self.extras

    @property
    def may_mix_indexes(self) -> bool:
        """Tell whether uv is let look past an index that has a package, so that its answers have to be checked.

        People give pip partial mirrors, whose one release of a package must not hide all the others.
        """
        return any(index != self.default for index in self.added)

    def uv_variables(self, pools_indexes: bool = False) -> dict[str, str]:
        """Return the environment variables that tell uv of the added indexes. Unlike flags, they hide a login.

        With `pools_indexes`, uv chooses among the files of all indexes at once, as pip does.
        """
        variables = {}
        if self.default and self.default in self.added:
            variables["UV_DEFAULT_INDEX"] = _with_name(self.default)
        added = [index for index in self.added if index != self.default]
        lists = [
            ("UV_INDEX", " ", [_with_name(index) for index in added if not index.flat]),
            ("UV_FIND_LINKS", ",", [index.url for index in added if index.flat]),
        ]
        for name, separator, values in lists:
            if values:
                variables[name] = separator.join(filter(None, [os.environ.get(name), *values]))
        if self.may_mix_indexes:
            variables["UV_INDEX_STRATEGY"] = "unsafe-best-match" if pools_indexes else "unsafe-first-match"
        return variables


def _with_name(index: PackageIndex) -> str:
    return f"{index.name}={index.url}" if index.name else index.url


def search_path(
    uv_urls: Sequence[str], project: Sequence[PackageIndex], pip: PipSettings, is_pypi: Callable[[str], bool]
) -> SearchPath:
    """Put the indexes of all three in order. `uv_urls` has uv's default index, and then its other ones.

    PyPI always comes last, so that nobody can take over a private package by publishing its name there.
    """
    own_default, *own_extras = map(PackageIndex, uv_urls)
    of_project = [index for index in project if index.url not in uv_urls]
    of_pip = [PackageIndex(url, flat=True) for url in pip.find_links]
    if not pip.no_index:
        of_pip += map(PackageIndex, pip.extra_index_urls)
        if pip.index_url:
            keeps_pypi = any(map(is_pypi, pip.extra_index_urls))
            of_pip.append(PackageIndex(pip.index_url, default=not keeps_pypi))
    added = [index for index in (*of_project, *of_pip) if index.url not in uv_urls and not is_pypi(index.url)]

    default: PackageIndex | None = own_default
    is_overridden = os.environ.get("UV_DEFAULT_INDEX") or os.environ.get("UV_INDEX_URL")
    project_default = next((index for index in of_project if index.default), None)
    if project_default in added and not is_overridden:
        default = project_default
    elif (added or pip.no_index) and is_pypi(own_default.url):
        default = next((index for index in added if index.default), own_default)
        if pip.no_index and not own_extras and not of_project:
            default = None

    in_order = [*(index for index in added if index in of_project), *own_extras, *added]
    extras = tuple(index for index in dict.fromkeys(in_order) if index != default)
    return SearchPath(extras, default, tuple(dict.fromkeys(added)))
