"""Reads the JSON files that envbuild stores for its users, whichever release wrote them."""

from __future__ import annotations

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ValidationError

from envbuild.errors import InputError

T = TypeVar("T")
Document = dict[str, Any]


def read_document(path: Path, parse: Callable[[Document], T], *, kind: str, newest_format: int, hint: str) -> T:
    """Read a stored file of some kind, such as "a results file", and return what `parse` makes of it.

    `parse` gets a document of any format up to the newest, and is the place to migrate an earlier one.
    """
    try:
        document = json.loads(path.read_bytes())
        if document["format"] not in range(1, newest_format + 1):
            why = f"this envbuild reads format {newest_format}"
            raise InputError(f"{path} has format {document['format']}", why, "upgrade envbuild")
        return parse(document)
    except ValidationError as error:
        first = error.errors()[0]
        raise InputError(f"{path} is damaged", f"{'.'.join(map(str, first['loc']))}: {first['msg']}", hint) from None
    except OSError as error:
        raise InputError(f"can't read {path}", error.strerror or str(error), hint) from None
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise InputError(f"{path} is damaged, or is not {kind}", f"{type(error).__name__}: {error}", hint) from None
