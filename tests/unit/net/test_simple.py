"""Listing the wheels of an index in a folder."""

from envbuild.net.http import Http
from envbuild.net.simple import list_wheels


def test_a_wheel_with_several_abi_tags_is_listed_for_each_that_an_image_can_use(tmp_path):
    (tmp_path / "demo").mkdir()
    for release_and_abis in ("1.0-cp311.cp312-cp311.cp312", "2.0-cp315-abi3.abi3t", "3.0-cp313-cp313t"):
        (tmp_path / "demo" / f"demo-{release_and_abis}-manylinux_2_28_x86_64.whl").touch()
    releases = list_wheels(Http(), tmp_path.as_uri(), "demo")
    pythons = {str(version): [wheel.python for wheel in wheels] for version, wheels in releases.items()}
    assert pythons == {"1.0": [(3, 11), (3, 12)], "2.0": [None]}
