"""The kinds of value in matrix.toml, each with its check. Text that passes is safe to put in a Dockerfile."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, TypeVar

from packaging.version import Version
from pydantic import AfterValidator, BeforeValidator, ValidationInfo, WithJsonSchema

from envbuild.catalog import shipped_axes
from envbuild.catalog.gpus import Gpu, find_gpu
from envbuild.catalog.model import Framework
from envbuild.catalog.recipe import NUMBER, Axis, find_axis
from envbuild.errors import InputError
from envbuild.solver.image import PLACEHOLDER
from envbuild.solver.selector import parse_gpu_condition
from envbuild.solver.spec import check_requirement, parse_framework, parse_frameworks
from envbuild.util.versions import Range, parse_version

T = TypeVar("T")
BOOTSTRAP = "bootstrap:"
# A tag or digest can't start with "-" or hold a space, so a reference stays one word wherever it goes.
REFERENCE = re.compile(
    r"(?P<name>(?:[A-Za-z0-9][A-Za-z0-9.-]*(?::[0-9]+)?/)?[a-z0-9][a-z0-9._/-]*)"
    r"(?::(?P<tag>[A-Za-z0-9_][A-Za-z0-9_.-]{0,127}))?(?:@(?P<digest>sha256:[0-9a-f]{64}))?"
)
_UNITS = {"": 1, "k": 1 << 10, "m": 1 << 20, "g": 1 << 30, "t": 1 << 40}


@dataclass(frozen=True)
class Vocabulary:
    """The names that a project adds to envbuild's own."""

    gpus: Sequence[Gpu] = ()
    recipes: Sequence[Framework] = ()
    axes: Mapping[str, Axis] = field(default_factory=shipped_axes)

    def axis(self, name: str) -> Axis:
        return find_axis(name, self.axes)


def vocabulary(info: ValidationInfo) -> Vocabulary:
    return info.context or Vocabulary()


def _text(value: object) -> object:
    """`cuda = 12` is as good as `cuda = "12"`. Floats arrive as the text that was typed."""
    return str(value) if isinstance(value, int) and not isinstance(value, bool) else value


def checked(check: Callable[[str], object], numbers: bool = True) -> Any:
    def validate(text: str) -> str:
        check(text)
        return text.strip()

    schema = WithJsonSchema({"type": ["string", "number"] if numbers else "string"})
    return Annotated[str, BeforeValidator(_text), AfterValidator(validate), schema]


def one_or_more(item: Any, least: int = 0) -> Any:
    def listed(value: object) -> object:
        if value == [] and least:
            raise ValueError("this list is empty; give a value, or leave the key out")
        return value if isinstance(value, list) else [value]

    return Annotated[list[item], BeforeValidator(listed, json_schema_input_type=item | list[item])]


Tables = Annotated[list[T], BeforeValidator(lambda value: value if isinstance(value, list) else [value])]


def _matching(pattern: str | re.Pattern[str], what: str) -> Callable[[str], None]:
    def check(text: str) -> None:
        if not re.fullmatch(pattern, text.strip()):
            raise ValueError(f"{text!r} is not {what}")

    return check


def check_base(text: str) -> None:
    pattern = r"bootstrap:[a-z]+" if text.startswith(BOOTSTRAP) else REFERENCE
    _matching(pattern, 'an image name such as "debian:bookworm-slim" or "bootstrap:bookworm"')(text)


def parse_size(text: str) -> int:
    found = re.fullmatch(r"([0-9]+(?:\.[0-9]+)?) ?([kmgt]?)(?:i?b)?", text.strip().lower())
    if not found or (size := int(float(found[1]) * _UNITS[found[2]])) < 8 << 20:
        raise ValueError(f'{text!r} is not a size of at least 8 MB; write it like "8g" or "512m"')
    return size


def _project_name(text: str) -> None:
    _matching(r"(?=.{1,64}$)[a-z0-9]+([._-][a-z0-9]+)*", "a name of lower-case letters, digits, dots and dashes")(text)
    if text.strip().partition("-")[0] == "envbuild":
        raise ValueError(f"{text!r} starts like the names that envbuild gives to images of its own")


def _one_line(text: str) -> str:
    if re.search(r"[\x00-\x1f\x7f]", text):
        raise ValueError("a line break or control character can't be used here")
    return text


def _inside(text: str) -> None:
    if not _one_line(text).strip() or text.strip().startswith("/") or ".." in text.strip().split("/"):
        raise ValueError(f"{text!r} must be a path that stays inside the folder")


def _script(text: str) -> None:
    if not text.strip() or "\0" in text:
        raise ValueError("this is not a command")


def _instructions(text: str) -> None:
    if re.search(r"(?im)^\s*FROM\s+(?!.*\bimport\b)", text):
        raise ValueError("these are added to the cell's Dockerfile, so they can't have a FROM; use templates for that")
    if text.rstrip().endswith("\\"):
        raise ValueError("its last line ends in a backslash")


def _release(text: str) -> None:
    if Version(text).local or Version(text).epoch:
        raise ValueError(f'{text!r} has a "+" or "!", which a tag can\'t')


def _fillable(check: Callable[[str], object], numbers: bool = False) -> Any:
    """It is checked with a number in the place of {version} and the like."""
    return checked(lambda text: check(PLACEHOLDER.sub("1", text)), numbers)


def _known(parse: Callable[[str, Vocabulary], object], numbers: bool = True) -> Any:
    def validate(text: str, info: ValidationInfo) -> str:
        try:
            parse(text, vocabulary(info))
        except InputError as error:
            raise ValueError("; ".join(filter(None, [error.what, error.why, error.hint]))) from None
        return text

    schema = WithJsonSchema({"type": ["string", "number"] if numbers else "string"})
    return Annotated[str, BeforeValidator(_text), AfterValidator(validate), schema]


def version(axis: str) -> Any:
    return checked(lambda text: parse_version(axis, text))


def version_range(axis: str) -> Any:
    return checked(lambda text: Range.parse(axis, text))


FRAMEWORK = _known(lambda text, known: parse_framework(text, known.recipes), numbers=False)
FRAMEWORKS = _known(lambda text, known: parse_frameworks(text, known.recipes), numbers=False)
REQUIREMENT = _fillable(check_requirement)
BASE = _fillable(check_base)
APT = _fillable(_matching(r"[a-z0-9][a-z0-9+.-]+(:[a-z0-9]+)?(=[A-Za-z0-9.+:~*-]+)?", "a Debian package's name"))
CONDA = _fillable(_matching(r"\w[\w.-]*([ =<>!~][\w.*+=<>!~,| ]*)?", 'a conda-forge package such as "ffmpeg=7"'))
GCC = _fillable(_matching(NUMBER, 'a gcc version such as "12"'), numbers=True)
LETTERS = checked(_matching("[a-z]{1,20}", "a name of lower-case letters alone, as a cell's id needs"), False)
RELEASE = checked(_release)
INSIDE = checked(_inside, False)
GLOB = checked(_matching(r"/[^\x00-\x1f]+", "a path in the image, from /"), False)
ADDRESS = _fillable(_matching(r"((https?|ssh|file)://|git@)\S+|[\w./][^:\x00-\x1f]*", "an address or a path"))
PROJECT = _fillable(_matching(r"[A-Za-z0-9][\w.-]*", "a project's name"))
SHA256 = checked(_matching("[0-9a-f]{64}", "a sha256 of 64 hexadecimal digits"), False)
COMMIT = checked(
    _matching("[0-9a-f]{40}", "a whole commit id of 40 hexadecimal digits; a tag or branch can move"), False
)
SCRIPT, INSTRUCTIONS = checked(_script, False), checked(_instructions, False)
NAME = checked(_matching(r"[a-z0-9][a-z0-9._-]{0,63}", "a name of lower-case letters, digits, dots and dashes"), False)
PROJECT_NAME = checked(_project_name, False)
VARIABLE = checked(_matching(r"[A-Za-z_][A-Za-z0-9_]*", "an environment variable's name"), False)
CAPABILITY = checked(_matching(r"[0-9]{1,2}\.[0-9]", 'a compute capability such as "8.6"'))
CUBIN = checked(_matching(r"[0-9]{1,2}\.[0-9][af]?", 'a compute capability such as "8.6" or "9.0a"'))
OBJECT_NAME = checked(_matching(r"[a-z0-9]([a-z0-9.-]{0,251}[a-z0-9])?", "a name that Kubernetes allows"), False)
SIZE = checked(parse_size)
LINE = Annotated[str, BeforeValidator(_text), AfterValidator(_one_line)]
GPU = _known(lambda text, known: find_gpu(text, known.gpus))
GPU_CONDITION = _known(lambda text, known: parse_gpu_condition(text, known.gpus))
