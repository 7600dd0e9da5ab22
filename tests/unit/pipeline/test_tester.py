"""The pipeline reuses, grades and records alike for any runner. The runner here only says what it is told to."""

import shutil
from pathlib import Path

import pytest

from envbuild.engine import Ending
from envbuild.pipeline.recorder import ResultsRecorder
from envbuild.pipeline.tester import Tester
from envbuild.results.file import read_results
from envbuild.results.run import Check
from envbuild.runners.base import ImageUnderTest, Placement
from envbuild.suite.cifar import Dataset
from envbuild.suite.device import Device
from envbuild.suite.output import Broken, SuiteOutput
from envbuild.util.progress import Progress
from tests.support.locking import selection_of
from tests.support.paths import FORMAT_1

RESULTS = Path("new-results.json")
CLEAN = Ending(0, out_of_memory=False, timed_out=False)


def passing(plan):
    data = {"kind": plan.dataset.kind}
    return SuiteOutput([Check(name=name, status="pass", device="cpu", data=data) for name in plan.checks], CLEAN)


class FakeRunner:
    needs_registry = False
    device = Device()

    def __init__(self, outcome, placement):
        self.outcome = outcome
        self.placement = Placement(device=self.device, **placement)
        self.submitted = []

    def placements(self, cell, image):
        return [self.placement]

    def submit(self, test, done):
        self.submitted.append((test, done))

    def wait(self):
        for test, done in self.submitted:
            done(self.outcome(test.plan))


@pytest.fixture
def tested(envbuild):
    """Tests a cell in a session of its own. Returns its stored status, and how many tests the runner was asked for."""
    shutil.copytree(FORMAT_1, ".", dirs_exist_ok=True)

    def function(outcome=passing, digest="sha256:1", rerun=False, **placement):
        selection = selection_of()
        cell = selection.allowed[0]
        recorder = ResultsRecorder(selection, RESULTS, rerun)
        recorder.record_image(cell, "image", digest)
        runner = FakeRunner(outcome, placement)
        ends = []
        image = ImageUnderTest(reference="image", config_digest=digest)
        Tester(runner, recorder, Dataset(), Path("logs"), Progress()).test(cell, image, then=lambda: ends.append(cell))
        runner.wait()
        assert ends == [cell]
        (status,) = (result.status for result in read_results(RESULTS).cells if result.id == cell.id)
        return status, len(runner.submitted)

    return function


def test_a_run_is_recorded_and_then_reused(tested):
    assert [tested(), tested()] == [("verified", 1), ("verified", 0)]


@pytest.mark.parametrize(
    "change", [{"digest": "sha256:2"}, {"rerun": True}, {"surroundings": ("node",)}, {"is_identified": False}], ids=str
)
def test_a_run_is_not_reused_where_anything_may_differ(tested, change):
    tested()
    assert tested(**change) == ("verified", 1)


def test_a_suite_that_reports_nothing_fails_though_it_exits_0(tested):
    assert tested(lambda plan: SuiteOutput([], CLEAN)) == ("failed", 1)


def test_a_fault_of_the_machine_is_an_error_and_is_tried_again(tested):
    assert [tested(lambda plan: Broken("the node went away")), tested()] == [("error", 1), ("verified", 1)]
