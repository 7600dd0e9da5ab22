"""A binary search for the first bad release, which steps round those that can't be tried. It does no I/O."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Literal

Mark = Literal["good", "bad", "skip"]


def first_bad(releases: Sequence[str], mark: Callable[[str], Mark]) -> list[str]:
    """Return the suspects: the first release that is known to be bad, after any skipped ones just before it.

    The first of `releases` must be good and the last bad. `mark` tries one release.
    """
    last_good = 0
    earliest_bad = len(releases) - 1
    skipped: set[int] = set()
    while untried := [position for position in range(last_good + 1, earliest_bad) if position not in skipped]:
        middle = untried[len(untried) // 2]
        outcome = mark(releases[middle])
        if outcome == "good":
            last_good = middle
        elif outcome == "bad":
            earliest_bad = middle
        else:
            skipped.add(middle)
    return list(releases[last_good + 1 : earliest_bad + 1])
