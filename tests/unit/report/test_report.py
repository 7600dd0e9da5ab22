import shutil
from pathlib import Path
from xml.etree import ElementTree

import pytest
from playwright.sync_api import sync_playwright

from envbuild.results.run import Check, Diagnosis, Run
from tests.support.evidence import row_of, run_on, write_rows

NASTY = "<img src=x onerror=\"document.title='ran'\"> | [a](b) \x1b[0m ]]>"
ID = "torch2.8.0-cu12.8-cudnn9.10.2-py3.1{}".format


@pytest.fixture
def files(envbuild):
    failed = run_on("T4")
    finding = Diagnosis(cause="crash", line=NASTY, explanation=NASTY, fix=NASTY)
    checks = (*failed.checks, Check(name="fft", status="skip", detail=NASTY))
    failed = failed.model_copy(update={"checks": checks, "diagnosis": (finding,)})
    first = [row_of([run_on("A100")], python=python) for python in ("3.11", "3.12")]
    second = [row_of([failed], python="3.11"), row_of([], python="3.12"), row_of([], cuda="11.8")]
    second += [row_of([run_on()], "jax==0.7.2"), row_of([Run(device="cpu", error="disk")], "jax==0.7.2", python="3.11")]
    return write_rows("a.json", *first), write_rows("b.json", *second)


def test_files_add_up_in_any_order(envbuild, files):
    statuses = envbuild("report", *files, "--json").statuses
    assert (statuses[ID(1)], statuses[ID(2)], len(statuses)) == ("failed", "certified", 5)
    assert statuses == envbuild("report", "--results", *files[::-1], files[0], "--json").statuses


def test_the_pull_line_is_of_the_build_that_gave_the_status(envbuild):
    rows = row_of([run_on(None, "sha256:" + "2" * 64, day=2)]), row_of([run_on("A100")])
    text = envbuild("report", write_rows("a.json", *rows), "--repository", "images", "-o", "-").out
    assert f"images:{ID(2)}-111111111111<" in text and "2 different builds" in text


def test_markdown_keeps_text_as_text(envbuild, files):
    text = envbuild("report", *files, "--format", "markdown").out
    assert "| torch 2.8.0 | 12.8 | 9.10.2 | **FAIL** | PASS (GPU) |" in text
    assert "onerror" in text and not any(mark in text for mark in ("<img", "[a]"))


def test_junit_counts_a_required_skip_as_a_failure(envbuild, files):
    envbuild("report", *files, "-o", "junit.xml")
    root = ElementTree.parse("junit.xml").getroot()
    assert [root.get(count) for count in ("failures", "errors", "skipped")] == ["1", "1", "1"]
    assert root.find(".//testcase[@name='fft']/failure").get("message") == NASTY.replace("\x1b", "?")


def test_bad_input_loses_nothing(envbuild, files):
    assert "would replace" in envbuild("report", *files, "-o", files[0], code=2).err
    assert "can't read .envbuild/results.json" in envbuild("report", code=2).err


@pytest.mark.browser
def test_the_page_in_a_browser(envbuild, files):
    envbuild("report", *files, "--repository", "registry.example/images", "-o", "report.html")
    with sync_playwright() as playwright:
        quiet = ["--disable-background-networking", "--disable-component-update"]
        page = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=quiet).new_page()
        trouble = []
        page.on("pageerror", lambda error: trouble.append(error))
        page.on("request", lambda request: trouble.append(request.url))
        page.set_content(Path("report.html").read_text())
        assert page.title().startswith("envbuild") and page.locator("img").count() == 0
        page.get_by_role("link", name="PASS (GPU)").click()
        cell = page.locator(f'[id="{ID(2)}"]')
        assert cell.locator("code").inner_text() == f"docker pull registry.example/images:{ID(2)}-111111111111"
        assert cell.locator("polyline").is_visible() and "accuracy 40%" in cell.inner_text()
        assert "docker" not in page.locator(f'[id="{ID(1)}"]').inner_text()
        page.get_by_label("Framework").select_option("jax")
        assert page.locator("details:visible").count() == page.locator("#grid a:visible").count() == 2
        page.get_by_label("Search").fill("A100")
        assert page.get_by_text("No cell matches").is_visible()
        backgrounds = set()
        for scheme in ("light", "dark"):
            page.emulate_media(color_scheme=scheme)
            backgrounds.add(page.evaluate("getComputedStyle(document.body).backgroundColor"))
        assert (len(backgrounds), trouble) == (2, [])
