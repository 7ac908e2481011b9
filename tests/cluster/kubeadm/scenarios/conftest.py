"""A scenario here asks for the chart with its default values, or for a cluster without it."""

import itertools
import time
from collections.abc import Callable

import pytest

from harness import LAB, logged, sh, works


@pytest.fixture
def installed(undo: object) -> None:
    # An upgrade puts back every value that an earlier scenario has set.
    sh("chart upgrade --reset-values")
    works("reachable", 60)


@pytest.fixture
def not_installed(undo: object) -> None:
    sh("! h status edgegate || uninstall; cloud delete pod edgegate-doctor --ignore-not-found")
    sh("has_control_link")


@pytest.fixture
def logs_stay_up() -> Callable[[float, str], None]:
    """Reads logs all through a script, and limits the time between two reads that work."""

    def check(seconds: float, script: str) -> None:
        __tracebackhide__ = True
        reading = "timeout 2 kubectl logs web --limit-bytes 5 2>&1 | grep -q hello && date +%s.%3N"
        sh(f"start cp reader bash -c 'while :; do {reading}; sleep 0.1; done'")
        logged("cp/reader", ".")
        sh(f"{script}; await 30 reachable")
        ended = time.time()
        sh("stop cp reader")
        times = sorted([*map(float, (LAB / "cp/reader.log").read_text().split()), ended])
        gap = max(later - earlier for earlier, later in itertools.pairwise(times))
        print(f"`{script}`: logs were down for {gap:.2f} s")
        assert gap <= seconds

    return check
