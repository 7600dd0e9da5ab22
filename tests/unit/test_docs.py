"""The examples in the docs are real."""

import io
import re
import shlex
import sys
from pathlib import Path

import pytest

from tests.support.paths import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(language):
    return [text for page in PAGES for text in re.findall(rf"(?s)```{language}\n(.*?)```", page.read_text())]


@pytest.mark.parametrize("text", blocks("toml"), ids=lambda text: text[:20])
def test_a_matrix_file_has_cells_to_build(envbuild, text):
    for name in re.findall(r'"([\w-]+\.(?:py|txt|cu|jl))"', text):
        Path(name).touch()
    if "[[release]]" in text:
        Path("recipe.toml").write_text(text)
        text = f'recipes = "recipe.toml"\n[matrix]\nframework = {re.search(r"(?m)^name = (.*)", text)[1]}'
    Path("matrix.toml").write_text(text if "[matrix]" in text else f'matrix.framework = "torch"\n{text}')
    assert "planned" in envbuild("matrix", "--json").statuses.values()


@pytest.mark.parametrize("path", sorted(ROOT.glob("examples/*/matrix.toml")), ids=lambda path: path.parent.name)
def test_an_example_has_cells_to_build(envbuild, path):
    assert "planned" in envbuild("matrix", "-f", path, "--json").statuses.values()


@pytest.mark.parametrize("text", blocks("console"), ids=lambda text: text[:40])
def test_a_command_prints_what_is_shown(envbuild, monkeypatch, text):
    Path("matrix.toml").write_text((ROOT / "matrix.toml").read_text())
    line, _, shown = text.partition("\n")
    words = shlex.split(line)
    if words[1] == "echo":
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(words[2].encode())))
    assert envbuild(*words[words.index("envbuild") + 1 :], code=None).out == shown


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\(([\w./-]+)(?:#([\w-]+))?\)", page.read_text()):
        headings = re.findall(r"(?m)^#+ (.*)", (page.parent / name).read_text())
        assert not anchor or anchor in [heading.lower().replace(" ", "-") for heading in headings]
