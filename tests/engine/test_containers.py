"""What envbuild gets back from a container on a real engine."""

import pytest

from envbuild.api.session import working_in
from envbuild.engine import Launch

pytestmark = [pytest.mark.engine, pytest.mark.network]


def test_a_last_line_with_no_line_break_arrives_once(build):
    """Docker 20.10 leaves that line out of most streams that are being followed."""
    (cell,) = build("--no-smoke").cells.values()
    launch = Launch(cell["image"], ["sh", "-c", "echo first; sleep 0.05; printf last"], uses_localhost=False)
    with working_in(None) as services:
        outputs = {services.engine().output(launch) for _ in range(15)}
    assert outputs == {(0, "first\nlast")}
