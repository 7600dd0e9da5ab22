import json
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from envbuild.catalog import Catalog
from envbuild.pipeline.recorder import ResultsRecorder
from envbuild.results.shards import Shard, split
from envbuild.solver.matrix import Axes, Matrix, solve_matrix
from envbuild.solver.search import Context, Solver
from envbuild.solver.spec import parse_framework
from tests.support.command import write_matrix
from tests.support.evidence import row_of, run_on
from tests.support.locking import selection_of

FRAMEWORKS = tuple(map(parse_framework, ("torch==2.8.0", "jax==0.7.2")))
AXES = Axes(FRAMEWORKS, ((11, 8), (12, 6), (12, 8), (12, 9)), ((9, 10), (9, 13)), ((3, 11), (3, 12), (3, 13)))
CELLS = solve_matrix(Solver(Catalog(), Context()), Matrix(AXES))


@settings(max_examples=100)
@given(st.lists(st.sampled_from(range(len(CELLS))), unique=True), st.integers(1, 40))
def test_each_cell_is_in_one_shard_in_any_order_and_none_idles(places, count):
    cells = [CELLS[place] for place in places]
    parts = [{cell.id for cell in part} for part in split(cells, count)]
    assert sorted(name for part in parts for name in part) == sorted(cell.id for cell in cells) and len(parts) == count
    assert parts == [{cell.id for cell in part} for part in split(cells[::-1], count)]
    allowed = {cell.id for cell in cells if not cell.reasons}
    sizes = [len(part & allowed) for part in parts]
    assert sum(map(bool, sizes)) == min(count, len(allowed)) and max(sizes) <= 2 * len(allowed) / count + 1


def test_cells_that_share_layers_stay_together():
    cells = [cell for cell in CELLS if not cell.reasons][2:]  # so that even thirds would cut through each CUDA
    assert [{cell.cuda for cell in part} for part in split(cells, 3)] == [{"12.6"}, {"12.8"}, {"12.9"}]


def test_the_job_matrix_names_the_shards_and_their_cells(envbuild):
    write_matrix(
        'matrix = {framework = ["torch==2.8.0", "jax==0.7.2"], cuda = ["11.8", "12.8"], python = ["3.11", "3.12"]}'
    )
    for options, count in (([], 4), (["--shards", "2"], 2), (["--shards", "9"], 4)):
        ((key, jobs),) = json.loads(envbuild("matrix", "--format", "github", *options).out).items()
        assert (key, len(jobs)) == ("include", count)
        for job in jobs:
            statuses = envbuild("matrix", "--shard", job["shard"], "--json").statuses
            assert job["cells"] == sorted(name for name, status in statuses.items() if status == "planned")
    envbuild("matrix", "--format", "github", "--only", "*cu11.8*", code=1)
    assert "0 cells" in envbuild("matrix", "--shard", "9/9").out


@pytest.mark.parametrize("text", ["0/3", "4/3", "1", "a/b", "1/0", ""])
def test_a_bad_shard_is_refused(envbuild, text):
    write_matrix('matrix.framework = "torch"')
    assert "counting from 1" in envbuild("matrix", "--shard", text, code=2).err


def shard(index, whole="same", runs=(run_on(),)):  # noqa: B008
    row = row_of(runs, python=f"3.1{index}")
    about = {"index": index, "count": 3, "split": whole, "cells": [row.id]}
    Path(f"{index}.json").write_text(json.dumps({"format": 1, "shard": about, "cells": [row.model_dump(mode="json")]}))
    return f"{index}.json"


@pytest.mark.parametrize(
    ("third", "words"),
    [
        (None, "shard 3/3 is missing"),
        ({"whole": "other"}, "shard 3/3 ran on another matrix"),
        ({"runs": ()}, "did not test"),
    ],
)
def test_report_publish_and_gate_notice_a_gap(envbuild, third, words):
    files = [shard(1), shard(2), *([shard(3, **third)] if third else [])]
    for kind in ("markdown", "junit", "html"):
        assert words in envbuild("report", *files, "--format", kind, "-o", "-", code=1).out
    envbuild("report", *files, "--partial")
    Path("merged.json").write_text(envbuild("report", *files, "--json", code=1).out)
    for given_files in (files, ["merged.json"]):
        assert words in envbuild("publish", "127.0.0.1:1/none", *given_files, code=1).text
    write_matrix('matrix.framework = "torch==2.8.0"')
    baseline = [word for name in files for word in ("--baseline", name)]
    said = envbuild("gate", "--cudnn", "9.13", "--level", "verified", *baseline, "--results", files[0], code=1).text
    assert words in said and "is not a shard of this gate" in said
    envbuild("report", shard(1), shard(2), shard(3))
    envbuild("report", "merged.json", shard(3), code=1 if third and "whole" in third else 0)


def test_shards_of_other_checks_or_steps_do_not_belong_together(tmp_path):
    def whole(**texts):
        for name in ("check.py", "kernel.cu"):
            (tmp_path / name).write_text(texts.get(name.partition(".")[0], ""))
        own = 'image = {files = "kernel.cu", step.run = "make"}\nsmoke.check = {name = "mine", script = "check.py"}'
        return ResultsRecorder(
            selection_of(write_matrix(f'matrix.framework = "torch"\n{own}', tmp_path), shard=Shard(1, 2)),
            tmp_path / "absent.json",
        ).shard

    assert len({whole(), whole(), whole(check="1"), whole(kernel="1")}) == 3
