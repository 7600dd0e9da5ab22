"""Answers a question that differs from its earlier answer only in exact pins, without asking about every package.

uv asks the index for each package's page again once its copy is some minutes old, which is most of the time of a lock.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from envbuild.catalog.nvidia import applicable
from envbuild.errors import EnvbuildError
from envbuild.net.wheel_question import NeedsMetadataError, UnsatisfiableError, Wheel, WheelQuestion

Answer = dict[str, list[Wheel]]


def answer_from_cache(question: WheelQuestion, resolve: Callable[[WheelQuestion], Answer]) -> Answer | None:
    """Return the answer if uv's cache can give it once the newly pinned releases are fetched, or else None.

    An old page can hide a newer release. So the answer counts only if no release in it was uv's to choose: each is
    the one that the lock had or the one that the user has pinned, and each is a wheel.
    """
    locked = question.preferences
    asked = applicable(question.requirements, question.interpreter)
    changed = {
        line.name: part.version
        for line in asked
        for part in line.specifier
        if part.operator == "==" and line.name in locked and not part.contains(locked[line.name], prereleases=True)
    }
    is_all_locked = not question.dependencies and all(line.name in locked for line in asked)
    if not (changed or is_all_locked):
        return None
    lines = [f"{name}=={version}" for name, version in changed.items()]
    unchanged = sorted(locked.keys() - changed.keys())
    try:
        if changed:
            resolve(replace(question, requirements=lines, excludes=[*question.excludes, *unchanged]))
        answer = resolve(replace(question, offline=True))
    except (EnvbuildError, NeedsMetadataError, UnsatisfiableError):
        return None
    known = {**locked, **changed}
    is_settled = all(files[0].version == known.get(name) and not files[0].is_source for name, files in answer.items())
    return answer if is_settled else None
