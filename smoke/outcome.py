"""How a check ends, and the report that says so. A check returns `Passed`, or raises `Failed` or `Unavailable`."""

from __future__ import annotations

import traceback
from dataclasses import dataclass, field
from typing import Any, Callable, Iterable

STATUSES = ("pass", "fail", "skip")
_LONGEST_DETAIL = 600  # characters


@dataclass
class Passed:
    """A check has passed. `device` is where its results were computed, if it computed any."""

    detail: str
    device: str | None = None
    data: dict[str, Any] = field(default_factory=dict)


class Failed(Exception):
    """The thing that a check guards is broken."""

    def __init__(self, detail: str, data: dict[str, Any] | None = None, device: str | None = None) -> None:
        super().__init__(detail)
        self.data = data or {}
        self.device = device


class Unavailable(Exception):
    """The framework or device has no such feature by design, so there is nothing to check."""


def make_report(name: str, status: str, detail: str, device: str | None, data: dict[str, Any]) -> dict[str, Any]:
    """Return the report of one check, with its detail cut to one short line. The runner adds the duration."""
    detail = " ".join(detail.split())
    if len(detail) > _LONGEST_DETAIL:
        detail = detail[: _LONGEST_DETAIL - len("...")] + "..."
    return {"name": name, "status": status, "device": device, "detail": detail, "data": data}


def attempt(name: str, check: Callable[[], Passed]) -> dict[str, Any]:
    """Call a check and return its report. Log the traceback of any other error that made it fail."""
    try:
        passed = check()
    except Unavailable as reason:
        return make_report(name, "skip", str(reason), None, {})
    except Failed as failure:
        if failure.__cause__:
            traceback.print_exc()
        return make_report(name, "fail", str(failure), failure.device, failure.data)
    except Exception as error:
        traceback.print_exc()
        return make_report(name, "fail", f"{type(error).__name__}: {error}", None, {})
    return make_report(name, "pass", passed.detail, passed.device, passed.data)


def stand_in(notes: Iterable[str | None]) -> dict[str, Any]:
    """Return the data that names whatever ran in place of the real thing. It is empty if nothing did."""
    distinct = sorted({note for note in notes if note})
    return {"stand_in": "; ".join(distinct)} if distinct else {}
