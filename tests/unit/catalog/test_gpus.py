from __future__ import annotations

import contextlib
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from envbuild.catalog import gpus
from envbuild.catalog.gpus import Gpu, all_gpus, find_gpu
from envbuild.errors import InputError
from envbuild.util.files import tomllib

DATA = Path(gpus.__file__).parent / "data"
SERVER = "RTX PRO 6000 Blackwell Server Edition"

SPELLINGS = {
    ("A100", (8, 0)): [
        "a100",
        " A100\n",
        "NVIDIA A100-SXM4-80GB",
        "NVIDIA A100 80GB PCIe",
        "NVIDIA A100-PG509-200",
        "A100_80G",
        "nvidia-tesla-a100",
        "NVIDIA A100 Tensor Core GPU",
        "NVIDIA A100-SXM4-40GB MIG 1g.5gb",
        "NVIDIA-A100-SXM4-40GB-MIG-3g.20gb",
        "GRID A100D-80C",
        "GRID A100-7-40C",
    ],
    ("A10", (8, 6)): ["NVIDIA A10", "NVIDIA A10-24Q"],
    ("A10G", (8, 6)): ["NVIDIA A10G", "a10g"],
    ("V100", (7, 0)): ["Tesla V100-PCIE-16GB", "Tesla V100-SXM2-32GB-LS", "Tesla V100S-PCIE-32GB", "GRID V100DX-16Q"],
    ("H100", (9, 0)): ["NVIDIA H100 80GB HBM3", "NVIDIA H100 NVL", "H100NVL", "h100sxm5", "NVIDIA H100XM-80C"],
    ("GH200", (9, 0)): ["NVIDIA GH200 480GB", "NVIDIA GH200 144G HBM3e"],
    ("B300", (10, 3)): ["NVIDIA B300 SXM6 AC"],
    ("T4", (7, 5)): ["Tesla T4", "GRID T4-16Q"],
    ("L4", (8, 9)): ["NVIDIA L4"],
    ("L40", (8, 9)): ["NVIDIA L40"],
    ("L40S", (8, 9)): ["NVIDIA L40S", "NVIDIA L40S-48Q"],
    ("K40", (3, 5)): ["Tesla K40m"],
    ("GRID K520", (3, 0)): ["GRID K520", "k520"],
    ("A800", (8, 0)): ["NVIDIA A800-SXM4-80GB", "NVIDIA A800 40GB Active", "NVIDIA A800 80GB PCIe LC"],
    ("H800", (9, 0)): ["NVIDIA H800 PCIe"],
    ("H20", (9, 0)): ["NVIDIA H20", "NVIDIA H20-3e"],
    ("L20", (8, 9)): ["NVIDIA L20"],
    ("L2", (8, 9)): ["NVIDIA L2"],
    ("RTX 4090", (8, 9)): ["rtx4090", "4090", "NVIDIA® GeForce RTX™ 4090", "NVIDIA(R) GeForce RTX(TM) 4090"],
    ("RTX 4090 D", (8, 9)): ["NVIDIA GeForce RTX 4090 D", "4090D"],
    ("RTX 5090 D", (12, 0)): ["5090 D", "NVIDIA GeForce RTX 5090 D v2"],
    ("RTX 4070", (8, 9)): ["NVIDIA GeForce RTX 4070 Laptop GPU", "RTX 4070 Mobile"],
    ("RTX 4070 Ti Super", (8, 9)): ["NVIDIA GeForce RTX 4070 Ti SUPER", "4070tisuper"],
    ("RTX 3050", (8, 6)): ["NVIDIA GeForce RTX 3050 6GB Laptop GPU", "NVIDIA GeForce RTX 3050 OEM"],
    ("RTX 3050 A", (8, 9)): ["NVIDIA GeForce RTX 3050 A Laptop GPU"],
    ("RTX 2050", (8, 6)): ["NVIDIA GeForce RTX 2050"],
    ("RTX 2070 Super", (7, 5)): ["NVIDIA GeForce RTX 2070 Super with Max-Q Design"],
    ("GTX 1080 Ti", (6, 1)): ["1080ti", "GeForce GTX 1080Ti", "gtx-1080-ti"],
    ("GTX 960M", (5, 0)): ["GeForce GTX 960M"],
    ("GTX 960", (5, 2)): ["GeForce GTX 960"],
    ("MX450", (7, 5)): ["NVIDIA GeForce MX450", "MX 450"],
    ("TITAN X (Pascal)", (6, 1)): ["NVIDIA TITAN X (Pascal)"],
    ("GTX TITAN X", (5, 2)): ["GeForce GTX TITAN X", "Titan X (Maxwell)"],
    ("TITAN RTX", (7, 5)): ["NVIDIA TITAN RTX"],
    ("T1000", (7, 5)): ["NVIDIA T1000 8GB", "Quadro T1000 with Max-Q Design"],
    ("Quadro P4000", (6, 1)): ["P4000"],
    ("Quadro RTX 6000", (7, 5)): ["Quadro RTX 6000", "GRID RTX6000-24Q", "GRID RTX6000P-6Q"],
    ("Quadro RTX 8000", (7, 5)): ["RTX 8000"],
    ("RTX A6000", (8, 6)): ["NVIDIA RTX A6000", "A6000", "Quadro RTX A6000", "NVIDIA RTXA6000-48Q"],
    ("RTX 6000 Ada", (8, 9)): ["NVIDIA RTX 6000 Ada Generation", "6000ada", "NVIDIA RTX6000-Ada-48Q"],
    ("RTX 4000 Ada", (8, 9)): ["NVIDIA RTX 4000 SFF Ada Generation"],
    ("RTX 5880 Ada", (8, 9)): ["5880 Ada", "RTX 5880"],
    ("RTX PRO 6000 Blackwell", (12, 0)): [
        "RTX PRO 6000",
        "NVIDIA RTX PRO 6000 Blackwell Workstation Edition",
        "NVIDIA RTX PRO 6000 Blackwell Max-Q Workstation Edition",
    ],
    (SERVER, (12, 0)): [f"NVIDIA {SERVER}", "RTX PRO 6000 Server", "NVIDIA RTX Pro 6000 Blackwell DC-4-96Q"],
    ("RTX PRO 2000 Blackwell", (12, 0)): ["NVIDIA RTX PRO 2000 Blackwell Generation Laptop GPU"],
    ("GB10", (12, 1)): ["NVIDIA GB10", "DGX Spark"],
    ("sm_80", (8, 0)): ["sm_80", "SM80", "compute_80", "8.0", "8.0+PTX", "cc 8.0"],
    ("sm_90", (9, 0)): ["sm_90a", "9.0a"],
    ("sm_100", (10, 0)): ["sm_100f", "10.0"],
    ("sm_120", (12, 0)): ["sm_120", "12.0"],
}


def refusal(text: str, extra: list[Gpu] | None = None) -> str:
    with pytest.raises(InputError) as caught:
        find_gpu(text, extra or ())
    return caught.value.render()


@pytest.mark.parametrize(("text", "expected"), [(text, gpu) for gpu, texts in SPELLINGS.items() for text in texts])
def test_names_as_people_and_tools_write_them(text: str, expected: tuple[str, tuple[int, int]]) -> None:
    gpu = find_gpu(text)
    assert (gpu.name, gpu.capability, gpu.count) == (*expected, 1)


@pytest.mark.parametrize(
    ("text", "name", "count"),
    [
        ("p3.2xlarge", "V100", 1),
        ("P4D.24XLARGE", "A100", 8),
        ("ml.g5.12xlarge", "A10G", 4),
        ("g5.16xlarge", "A10G", 1),
        ("g4dn.metal", "T4", 8),
        ("p2.16xlarge", "K80", 16),
        ("p6-b200.48xlarge", "B200", 8),
        ("g7e.12xlarge", SERVER, 2),
        ("g2.2xlarge", "GRID K520", 1),
        ("g2-standard-24", "L4", 2),
        ("g2-standard-32", "L4", 1),
        ("a2-megagpu-16g", "A100", 16),
        ("a3-highgpu-8g", "H100", 8),
        ("Standard_NC24ads_A100_v4", "A100", 1),
        ("nd96isr_h100_v5", "H100", 8),
        ("Standard NC64as T4 v3", "T4", 4),
        ("Standard_NC12_Promo", "K80", 2),
    ],
)
def test_instance_types_carry_their_gpu_count(text: str, name: str, count: int) -> None:
    gpu = find_gpu(text)
    assert (gpu.name, gpu.count, gpu.capability) == (name, count, find_gpu(name).capability)


@pytest.mark.parametrize(
    ("text", "choices"),
    [
        ("RTX 6000", ["Quadro RTX 6000", "RTX A6000", "RTX 6000 Ada", "RTX PRO 6000 Blackwell"]),
        ("4000", ["Quadro RTX 4000", "RTX 4000 Ada"]),
        ("RTX 4500", ["RTX A4500", "RTX 4500 Ada", "RTX PRO 4500 Blackwell"]),
        ("Titan X", ["GTX TITAN X", "TITAN X (Pascal)"]),
        ("titan", ["GTX TITAN", "TITAN V", "TITAN RTX"]),
        ("GeForce GTX 860M", ["sm_30", "sm_50"]),
    ],
)
def test_an_ambiguous_name_lists_what_it_could_be(text: str, choices: list[str]) -> None:
    message = refusal(text)
    assert "ambiguous" in message
    assert [choice for choice in choices if choice not in message] == []


@pytest.mark.parametrize(
    ("text", "near"),
    [
        ("A1OO", None),
        ("H1000", "H100"),
        ("RTX 4095", "RTX 4090"),
        ("GTX 4090", "RTX 4090"),
        ("RTX 4090 Ti", "RTX 4090"),
        ("RTX 5500", "RTX A5500"),
        ("A100 and more", None),
        ("p4d", "p4d.24xlarge"),
        ("p4d.2xlarge", "p4d.24xlarge"),
        ("Standard_NC24ads_A100_v5", "Standard_NC24ads_A100_v4"),
        ("Radeon RX 7900", None),
        ("NVIDIA", None),
        ("Quadro", None),
        ("A100显卡", "A100"),
        ("12.8", "12.0 or 12.1"),
        ("sm_85", "8.6"),
        ("sm_800", None),
    ],
)
def test_an_unknown_name_gets_near_matches_and_no_guess(text: str, near: str | None) -> None:
    message = refusal(text)
    assert message.startswith(f"error: unknown GPU {text!r}")
    assert near is None or near in message.partition("did you mean")[2].partition("?")[0]


def test_empty_and_endless_names_are_refused_briefly() -> None:
    assert "empty" in refusal("  ")
    assert len(refusal("A" * 1_000_000)) < 300


def test_a_capability_newer_than_the_catalog_is_weak() -> None:
    gpu = find_gpu("sm_130")
    assert (gpu.capability, gpu.weak) == ((13, 0), True)
    assert not find_gpu("sm_120").weak


def test_what_the_solver_needs_to_know_about_a_model() -> None:
    assert [find_gpu(name).datacenter for name in ("A100", SERVER, "RTX 4090", "sm_80")] == [True, True, False, None]
    assert [find_gpu(name).arm for name in ("GH200", "g5g.xlarge", "Orin", "H200")] == [True, True, True, False]
    assert (find_gpu("g2.2xlarge").last_driver, find_gpu("g2.2xlarge").weak) == (367, False)
    assert (find_gpu("K80").last_driver, find_gpu("K80").weak) == (None, False)


def test_the_users_own_gpus_win() -> None:
    corrected, new = Gpu("RTX 4090", (8, 6), "ours"), Gpu("Lab Card X1", (12, 2), "ours")
    chosen, v100 = Gpu("RTX 6000", (8, 9), "ours"), Gpu("V100", (7, 2), "ours")
    extra = [corrected, new, chosen, v100]
    assert find_gpu("4090", extra) == corrected
    assert find_gpu("NVIDIA lab-card x1", extra) == new
    assert find_gpu("rtx6000", extra) == chosen
    assert find_gpu("sm_122", extra).capability == (12, 2)
    assert (find_gpu("p3.8xlarge", extra).capability, find_gpu("p3.8xlarge", extra).count) == ((7, 2), 4)
    assert find_gpu("A100", extra) == find_gpu("A100")
    assert "Lab Card X1" in refusal("lab card x2", extra)


def test_own_gpus_that_differ_only_in_memory_need_their_full_names() -> None:
    extra = [Gpu("X9 40GB", (8, 0), "ours"), Gpu("X9 80GB", (9, 0), "ours")]
    assert find_gpu("x9 80gb", extra) == extra[1]
    assert "ambiguous" in refusal("X9", extra)


def test_every_model_is_found_by_its_name_and_has_a_real_capability_and_a_source() -> None:
    facts = tomllib.loads((DATA / "gpus.toml").read_text())
    assert facts["format"] == 1
    assert len(all_gpus()) == sum(len(group["names"].split(", ")) for group in facts["models"])
    for gpu in all_gpus():
        assert find_gpu(gpu.name) == find_gpu(f"NVIDIA {gpu.name.upper()}") == gpu
        assert find_gpu("{}.{}".format(*gpu.capability)).capability == gpu.capability
        assert gpu.weak or "https://" in gpu.source
    for table, suffix in (("aliases", ""), ("virtual", "-8Q")):
        for name, others in facts[table].items():
            assert {find_gpu(other + suffix).name for other in others.split(", ")} == {name}


def test_every_instance_type_is_found_with_its_own_gpu_and_count() -> None:
    facts = tomllib.loads((DATA / "instances.toml").read_text())
    assert facts["format"] == 1
    for family in facts["families"]:
        for count, sizes in family["gpus"].items():
            for size in sizes.split():
                gpu = find_gpu(family["type"].replace("*", size))
                assert (gpu.name, gpu.count) == (family["gpu"], int(count))
                assert facts["sources"][family["source"]] in gpu.source


@settings(deadline=None, max_examples=60)
@given(st.text(max_size=30) | st.text("rtxa0146 .-_gsm", max_size=10))
def test_any_text_gives_a_real_gpu_or_an_input_error(text: str) -> None:
    with contextlib.suppress(InputError):
        gpu = find_gpu(text)
        assert find_gpu(gpu.name).capability == gpu.capability
