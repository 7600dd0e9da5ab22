"""`envbuild matrix` and `init`, and the matrix file as people write it."""

import json
import re
from pathlib import Path

import jsonschema
import pytest

from envbuild.config.project import load_project
from envbuild.solver.matrix import solve_matrix
from envbuild.util.files import tomllib
from tests.support.command import write_matrix
from tests.support.paths import ROOT

PLAIN = '[matrix]\nframework = ["torch==2.8.0"]\ncuda = ["12.8"]\npython = ["3.10"]\n'
CELL = "torch2.8.0-cu12.8-cudnn9.10.2-py3.10"


def test_the_committed_matrix(envbuild):
    Path("matrix.toml").write_text((ROOT / "matrix.toml").read_text())
    cells = envbuild("matrix", "--json").json["cells"]
    assert sorted((cell["cuda"], cell["status"]) for cell in cells) == 4 * [("11.8", "rejected")] + 4 * [
        ("12.8", "planned")
    ]
    keys = {"id", "framework", "version", "cuda", "cudnn", "python", "axes", "status", "reasons", "image", "runs"}
    assert all(keys <= set(cell) and re.fullmatch(r"\w[\w.-]{0,127}", cell["id"]) for cell in cells)
    assert "torch 2.8.0 has no build that runs on CUDA 11.8" in envbuild("matrix").text
    assert [path.name for path in Path().iterdir()] == ["matrix.toml"]


@pytest.mark.parametrize(
    "content",
    [
        PLAIN.encode("utf-8-sig"),
        PLAIN.encode("utf-16"),
        PLAIN.replace("\n", "\r\n").encode(),
        b"[matrix]\nframework = 'torch==2.8.0'\ncuda = [12.8]\npython = [3.10]",
        b"[matrix]\nframework = 'PyTorch 2.8'\ncuda = 'cu128'\npython = 'py310'\ncudnn = 9",
        b"[matrix]\nframework = 'torch==2.8.0+cu128'\npython = 3.10",
        b"[matrix]\nframework = ['torch==2.8.0', ' pytorch == 2.8.0 ']\ncuda = [12, '12.8']\npython = '3.10'",
    ],
)
def test_ways_of_writing_one_matrix(envbuild, content):
    Path("matrix.toml").write_bytes(content)
    assert envbuild("matrix", "--json").statuses == {CELL: "planned"}


def test_every_mistake_is_reported_with_its_line(envbuild):
    write_matrix("""\
        [matrix]
        framework = ["torch", "tensorflw"]
        pyton = "3.12"
        packages = ["pillow"]
        [[target]]
        gpu = "A100"
        [[target]]
        gpu = "RTX 4095"
    """)
    said = envbuild("matrix", code=2).err
    assert "has 4 mistakes" in said
    for pattern in ("line 2: .*'tensorflow'", "line 3: .*'python'", r"line 4: .*under \[image\]", "line 8: .*4090"):
        assert re.search(pattern, said)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "matrix is missing"),
        ("matrix:\n  framework: torch", "TOML, not YAML"),
        ("[matrix]\nframework = \u201ctorch\u201d", "curly quotes"),
        ("[matrix]\nframework = 'torch'\ncuda = [12.8.1]", "in quotes"),
        ("[matrix]\nframework = []", "this list is empty"),
        ("[matrix]\nframework = 'torch==2.8.0+cpu'", "not a CUDA build"),
        ("format = 2\n" + PLAIN, "upgrade envbuild"),
        (PLAIN + "[[exclude]]", "matches every cell"),
        (PLAIN + "[image]\nbase = 'debian\\nRUN true'", "is not an image name"),
        (PLAIN + "[image]\napt = ['git; true']", "is not a Debian package's name"),
        (PLAIN + "[image]\npackages = ['--index-url=elsewhere']", "is not a requirement"),
        (PLAIN + '[image.env]\nA = "1\\nRUN true"', "line break"),
        (PLAIN + "[[smoke.check]]\nname = 'conv'\ncommand = 'true'", "a built-in check has that name"),
        (PLAIN + "[[smoke.check]]\nname = 'mine'\nscript = '../x.py'", "must lie in the folder"),
        (PLAIN + "#" * 1_000_000, "up to 1 MB"),
    ],
    ids=lambda text: text[-30:],
)
def test_bad_files_are_refused_with_their_cause(envbuild, text, words):
    Path("matrix.toml").write_text(text)
    assert words in envbuild("matrix", code=2).text


def test_more_than_a_million_cells_are_refused(envbuild):
    def axis(major):
        return json.dumps([f"{major}.{minor}" for minor in range(101)])

    write_matrix(f"[matrix]\nframework = 'torch'\ncuda = {axis(12)}\ncudnn = {axis(9)}\npython = {axis(3)}")
    assert "has 1,030,301 cells" in envbuild("matrix", code=2).err


def test_a_missing_file_points_to_init(envbuild):
    assert "envbuild init" in envbuild("matrix", code=2).err


def test_excludes_includes_and_only(envbuild):
    write_matrix("""
        matrix = {framework = ["torch==2.8.0", "jax==0.7.2"], cuda = "12.8", python = ["3.11", "3.12"]}
        exclude = [{framework = "jax", python = "<3.12"}]
        include = [{framework = "cupy==13.6.0", cuda = "11.8", python = "3.11"}]
    """)
    cells = envbuild("matrix", "--json").json["cells"]
    assert [(it["framework"], it["python"]) for it in cells] == [
        ("torch", "3.11"), ("torch", "3.12"), ("jax", "3.12"), ("cupy", "3.11"),
    ]  # fmt: skip
    assert (cells[-1]["id"], cells[-1]["cudnn"]) == ("cupy13.6.0-cu11.8-py3.11", None)
    assert len(envbuild("matrix", "--only", "*py3.12", "--only", "cupy", "--json").cells) == 3
    assert "no cell matches" in envbuild("matrix", "--only", "tensorflow*", code=1).err


def test_overrides_add_to_lists_and_replace_the_rest(tmp_path):
    text = """
        matrix.framework = ["torch", "jax"]
        image = {packages = ["pillow"], env = {A = "1"}}
        override = [{framework = "torch", packages = "torchvision", base = "ubuntu:24.04", env = {B = "2"}}]
    """
    project = load_project(write_matrix(text, tmp_path))
    torch, jax = (cell.chosen.image for cell in solve_matrix(project.solver(), project.matrix))
    assert (torch.packages, torch.base, torch.env) == (("pillow", "torchvision"), "ubuntu:24.04", {"A": "1", "B": "2"})
    assert (jax.packages, jax.base, jax.env) == (("pillow",), "debian:bookworm-slim", {"A": "1"})


def test_the_grid_says_which_cells_serve_which_machines(envbuild):
    write_matrix("""
        matrix = {framework = "torch==2.8.0", cuda = ["12.6", "12.8"], python = "3.12"}
        target = [{gpu = "GTX 1080"}, {gpu = "RTX 5090", driver = "580"}]
    """)
    said = envbuild("matrix")
    assert re.search(r"12\.6 .* planned A ", said.out) and re.search(r"12\.8 .* planned B ", said.out)
    assert "not for A: torch 2.8.0" in said.text
    served = [[it["served"] for it in cell["targets"]] for cell in envbuild("matrix", "--json").json["cells"]]
    assert served == [[True, False], [True, False]]


def test_a_wide_grid_fits_80_columns(envbuild):
    write_matrix("""
        [matrix]
        framework = ["onnxruntime==1.23.2", "tensorflow==2.16.1", "torch"]
        cuda = ["11.8", "12.8.1", "13.0"]
        python = ["3.8", "3.9", "3.10", "3.11", "3.12", "3.13", "3.14"]
    """)
    lines = envbuild("matrix").out.splitlines()
    assert max(map(len, lines)) <= 80
    assert sum(line.count("Python 3.") for line in lines if line.startswith("framework")) == 7


def test_an_ignored_rule_is_recorded(envbuild):
    write_matrix(PLAIN + "cudnn = '9.1'")
    (cell,) = envbuild("matrix", "--ignore-rule", "framework-cudnn", "--json").json["cells"]
    assert (cell["status"], [it["rule"] for it in cell["ignored_rules"]]) == ("planned", ["framework-cudnn"])


def test_build_options_without_build_are_refused(envbuild):
    assert "no effect without --build" in envbuild("matrix", "--device", "gpu", code=2).err


@pytest.mark.parametrize("options", [[], ["--gpu", "p3.8xlarge"], ["--gpu", "T4", "--driver", "470"]])
def test_init_writes_a_matrix_with_a_cell_for_each_framework(envbuild, options):
    envbuild("init", *options)
    cells = envbuild("matrix", "--json").json["cells"]
    assert {cell["framework"] for cell in cells if cell["status"] == "planned"} == {"torch", "jax"}
    jsonschema.validate(tomllib.loads(Path("matrix.toml").read_text()), json.loads(envbuild("schema").out))


def test_init_keeps_an_existing_file(envbuild):
    write_matrix("mine")
    envbuild("init", code=2)
    assert Path("matrix.toml").read_text() == "mine"


def test_the_committed_schema_is_current(envbuild):
    schema = envbuild("schema").out
    assert (ROOT / "docs/matrix.schema.json").read_text() == schema, "envbuild schema >docs/matrix.schema.json"
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate({"matrix": {"framework": "torch", "pyton": "3.12"}}, json.loads(schema))


def test_a_target_that_the_cells_compiler_predates_is_not_served(envbuild):
    write_matrix('matrix = {framework = "jax==0.7.2", cuda = "12.8"}\ntarget = [{gpu = "A100"}, {gpu = "B300"}]')
    (cell,) = envbuild("matrix", "--json").json["cells"]
    assert [[reason["rule"] for reason in it["reasons"]] for it in cell["targets"]] == [[], ["compiler-gpu"]]
