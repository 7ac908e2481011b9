"""Runs the lab's shell functions for a scenario, and judges what they print."""

import os
import re
import subprocess
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import pytest

HERE = Path(__file__).resolve().parent
REPO = HERE.parent.parent
LAB = Path(os.environ.get("LAB_DIR") or Path(tempfile.gettempdir(), "edgegate-lab"))
REAL = bool(os.environ.get("KUBEEDGE_BIN"))
LONGEST_COMMAND = 900


def needs(*variables: str) -> pytest.MarkDecorator:
    """Skips a scenario unless these environment variables are set."""
    missing = [name for name in variables if not os.environ.get(name)]
    return pytest.mark.skipif(bool(missing), reason=f"needs {' and '.join(missing)}")


real = needs("KUBEEDGE_BIN")


@dataclass
class Shell:
    """The shell files that every command can use. Each kind of lab sets its own."""

    library: Path = HERE / "lib/lab.sh"
    preamble: str = ""


shell = Shell()


def sh(script: str, status: int = 0) -> str:
    """Runs a script that must end with `status`, and returns its output."""
    __tracebackhide__ = True
    whole = f"source {shell.library}\n{shell.preamble}\n{script}"
    # A file, because a service that the script starts would keep a pipe open.
    with tempfile.TemporaryFile("w+", errors="replace") as file:
        ended = subprocess.run(
            ["bash", "-euo", "pipefail", "-c", whole],
            stdin=subprocess.DEVNULL,
            stdout=file,
            stderr=file,
            timeout=LONGEST_COMMAND,
            check=False,
        ).returncode
        file.seek(0)
        output = file.read().strip()
    if ended != status:
        fail(script, f"ended with status {ended}, not {status}", output)
    return output


def command_in(page: str, words: str) -> str:
    """Returns the one code block in a page of the manual that has these words."""
    blocks: list[str] = re.findall(r"(?s)```[a-z]+\n(.*?)```", (REPO / "docs" / page).read_text())
    [block] = [block for block in blocks if words in block]
    return block


def fail(script: str, what: str, output: str) -> None:
    __tracebackhide__ = True
    raise AssertionError(f"`{script.strip()}` {what}:\n{output[-3000:]}")


def until(seconds: float, check: Callable[[], object]) -> float:
    """Repeats a check until it raises nothing, and returns how long that took."""
    __tracebackhide__ = True
    began = time.monotonic()
    while True:
        try:
            check()
            return time.monotonic() - began
        except AssertionError as error:
            if time.monotonic() - began >= seconds:
                waited = f"after {seconds} s, " if seconds else ""
                raise AssertionError(f"{waited}{error}") from None
        time.sleep(0.1)


def prints(pattern: str, script: str, status: int = 0, wait: float = 0) -> float:
    """Checks that the output matches, where `.` matches newlines too."""
    __tracebackhide__ = True

    def check() -> None:
        if not re.search(pattern, output := sh(script, status), re.DOTALL):
            fail(script, f"did not print /{pattern}/", output)

    return until(wait, check)


def fails_with(pattern: str, script: str, wait: float = 0) -> float:
    __tracebackhide__ = True
    return prints(pattern, script, 1, wait)


def lacks(pattern: str, script: str, wait: float = 0) -> float:
    """Checks that the script succeeds, and that no line of its output matches."""
    __tracebackhide__ = True

    def check() -> None:
        if lines := [it for it in sh(script).split("\n") if re.search(pattern, it)]:
            fail(script, f"printed /{pattern}/", "\n".join(lines))

    return until(wait, check)


def works(script: str, wait: float) -> float:
    """Checks that the script succeeds within `wait` seconds."""
    __tracebackhide__ = True
    return until(wait, lambda: sh(script))


def logged(service: str, pattern: str) -> None:
    """Waits for a line in the log of `HOST/NAME`."""
    __tracebackhide__ = True

    def check() -> None:
        text = (LAB / f"{service}.log").read_text(errors="replace")
        if not re.search(pattern, text):
            fail(service, f"did not log /{pattern}/", text)

    until(20, check)


def answers_everywhere(who: str, addresses: str = ".", wait: float = 0) -> None:
    """Checks who answers an anonymous caller at cloudStream's addresses."""
    __tracebackhide__ = True
    prints(rf"^(({who}) at [^\n]*\n?)+$", f"who_answers_everywhere '{addresses}'", wait=wait)


@contextmanager
def unchanged(script: str) -> Iterator[None]:
    """Checks that the script prints the same, and something, before and after."""
    before = sh(script)
    assert before, f"`{script}` printed nothing"
    yield
    assert sh(script) == before, f"the output of `{script}` has changed"


def panics() -> Counter[str]:
    """Returns the lines that tell of a panic, in any run of an edge, a gateway, a relay or a pod of the chart."""
    rust = r"grep -has 'panicked at' $LAB/*/*.{earlier,log} $LAB/pod-logs/*/*/*"
    go = r"grep -hasE '^((Error: )?panic|fatal error)' $LAB/*/edge.{earlier,log}"
    return Counter(sh(f"{rust} || true; {go} || true").splitlines())


@contextmanager
def steady_load() -> Iterator[list[str]]:
    """Reads logs and runs execs all the while. The list then has a line for each failure."""
    failures: list[str] = []
    # containerd 1.6 hangs when one container gets dozens of execs at once, as it would after a wait.
    pods = [f"load-{number}" for number in range(8)] if REAL else ["web"]
    if REAL:
        sh("".join(f"pod {pod} edge-a & " for pod in pods) + "wait")
    # Ten a second, the rate of the manual's figures, take all of a slow machine's CPU with a debug build.
    every = "100ms" if REAL else "300ms"
    environment = f"LOAD_EVERY={every} EXEC_PODS={','.join(pods)} RECORD_EXECS={'/tmp/ran' if REAL else ''}"
    sh(f"start cp load env {environment} $CLIENTS/go.test -test.run TestSteadyLoad")
    logged("cp/load", "ok exec")
    yield failures
    sh("sleep 1; stop cp load")
    lines = (LAB / "cp/load.log").read_text().splitlines()
    failures += [line for line in lines if line.startswith("failed")]
    times = [int(line.split()[-1]) for line in lines if line.startswith("ok ")]
    print(f"{len(times)} requests worked, the slowest in {max(times)} ms, and {len(failures)} failed")
    print(*failures[:20], sep="\n")
    assert "PASS" in lines
    if REAL:
        ran = sh("; ".join(f"k exec {pod} -- cat /tmp/ran" for pod in pods)).split()
        assert ran and len(ran) == len(set(ran)), "a command ran twice"
