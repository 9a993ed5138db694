"""Let processes take turns of a fraction of a second, so that a machine whose speed drifts slows them all alike."""

import json
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

_WAITING, _RESULT = "@waiting\n", "@result "


class Turns:
    """The measured process's side. `seconds` has the length of each turn, without the waits between them."""

    def __init__(self) -> None:
        self.seconds: list[float] = []
        self._since: float | None = None

    def end(self) -> None:
        if self._since is not None:
            self.seconds.append(time.perf_counter() - self._since)
        self._since = None

    def wait(self) -> None:
        """End this turn, if one has begun, and wait for the next."""
        self.end()
        print(f"\n{_WAITING}", end="", flush=True)
        sys.stdin.readline()
        self._since = time.perf_counter()

    def report(self, **figures: Any) -> None:
        print(f"\n{_RESULT}{json.dumps({'seconds': self.seconds, 'memory': peak_resident_bytes(), **figures})}")


def in_turns(folder: Path, *commands: list[str]) -> list[dict[str, Any]]:
    """Run Python with each list of arguments, and return what each reported. Only one runs at any time."""
    processes, reports = [], []
    try:
        for command in commands:
            pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            processes.append(subprocess.Popen([sys.executable, *command], cwd=folder, **pipes))
            reports.append(_next_report(processes[-1]))
        used_seconds = [0.0] * len(processes)
        while waiting := [index for index, report in enumerate(reports) if report is None]:
            index = min(waiting, key=used_seconds.__getitem__)  # Turns differ in length, and none may run ahead.
            start = time.perf_counter()
            print(file=processes[index].stdin, flush=True)
            reports[index] = _next_report(processes[index])
            used_seconds[index] += time.perf_counter() - start
        return [report for report in reports if report]
    finally:
        for process in processes:
            with process:
                process.kill()


def _next_report(process: subprocess.Popen[str]) -> dict[str, Any] | None:
    """None if it waits for another turn."""
    for line in process.stdout or ():
        if line == _WAITING:
            return None
        if line.startswith(_RESULT):
            process.wait()
            return json.loads(line.removeprefix(_RESULT))
    raise subprocess.CalledProcessError(process.wait(), process.args)


def peak_resident_bytes() -> int:
    """Linux only. `getrusage` would carry the parent's peak over."""
    return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024
