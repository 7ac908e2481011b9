"""Each scenario here starts with the default gateway and working logs on edge-a."""

import pytest

from harness import works

# These run only when they are named.
collect_ignore = ["test_downloads.py", "test_faults.py", "test_image.py", "test_record.py"]


@pytest.fixture(autouse=True)
def working_node(undo: object) -> None:
    works("reachable", 90)
