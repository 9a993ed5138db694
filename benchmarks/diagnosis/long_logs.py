"""The time and RAM to read a long training log on standard input, with the error on its last line."""

import json
import subprocess
import sys

from benchmarks.running import Lines, Options, mib, table, target

_LINE = "[rank{0}]: 2031-01-02 03:04:05,678 INFO step {1} | loss 2.{1} | max memory allocated: 11.50 GiB | {0}.1 it/s\n"
_READ = """import resource, sys, time
from memfit.cli.main import main
start = time.process_time()
status = main(["explain", "-", "--json"])
peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
print(time.process_time() - start, peak, "torch" in sys.modules, file=sys.stderr)
sys.exit(status)"""


def run(options: Options) -> Lines:
    found = {megabytes: _read(megabytes * 10**6) for megabytes in options.some((10, 100, 1000))}
    rows = ((size, f"{seconds:.1f}", mib(peak), has_torch) for size, (seconds, peak, has_torch) in found.items())
    yield from table("Long logs", "MB | processor seconds | peak RAM, MiB | imports torch", rows)
    yield target("The longest log's RAM, over the shortest's", found[max(found)][1] / found[min(found)][1], at_most=1.1)


def _read(size_bytes: int) -> tuple[float, int, str]:
    block = "".join(_LINE.format(step % 8, step) for step in range(10_000)).encode()
    pipe = subprocess.PIPE
    with subprocess.Popen([sys.executable, "-c", _READ], stdin=pipe, stdout=pipe, stderr=pipe) as process:
        for _ in range(-(-size_bytes // len(block))):
            process.stdin.write(block)
        out, err = process.communicate(b"RuntimeError: CUDA out of memory. Tried to allocate 2.00 MiB")
    assert json.loads(out)["requested_bytes"] == 2 * 2**20
    seconds, peak_bytes, has_torch = err.decode().split()
    return float(seconds), int(peak_bytes), has_torch
