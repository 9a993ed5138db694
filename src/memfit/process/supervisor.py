"""The process between a caller and its `SupervisedWorker`. It confines the worker, and ends all that it has started.

It is run by its path, on memfit's interpreter: the worker's may have neither landlock nor psutil. It outlives a caller
that is killed, and then removes the caller's temporary folders too.
"""

import ctypes
import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path

END_SIGNAL = signal.SIGUSR1
LANDLOCK_VARIABLE = "MEMFIT_LANDLOCK_VERSION"
"""It tells the worker which version of Landlock's interface confines it, or 0."""

_PR_SET_CHILD_SUBREAPER = 36  # linux/prctl.h
_SHARED_MEMORY = "/dev/shm"  # Semaphores, and the batches of a DataLoader's workers.
_DEVICES = "null zero full tty ptmx pts nvidia* kfd dri"  # A script may ask nvidia-smi or rocm-smi about the machine.


def main(requests: Connection, replies: Connection) -> int:
    """Returns the worker's exit status, as a shell would. The pipes stay open, so the caller waits for that."""
    signals: list[int] = []
    for number in (END_SIGNAL, signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda number, _: signals.append(number))
    words, variables, writable, temporary, caller_id = requests.recv()
    if sys.platform == "linux":  # A process whose parent ends then becomes ours, even one that has left the session.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    version, confine = _landlock([*writable, *temporary])
    variables[LANDLOCK_VARIABLE] = str(version)
    status = None
    try:
        pipes = requests.fileno(), replies.fileno()
        process = subprocess.Popen(words, env=variables, pass_fds=pipes, preexec_fn=confine)
        os.setpgid(0, 0)  # The worker keeps the terminal, and a signal to the caller's group spares this process.
        while (status := process.poll()) is None and END_SIGNAL not in signals and os.getppid() == caller_id:
            time.sleep(0.02)
    except OSError as error:
        replies.send((None, error))
    finally:
        _end_descendants()
    if os.getppid() != caller_id:
        for folder in temporary:
            shutil.rmtree(folder, ignore_errors=True)
    return 128 - status if status and status < 0 else status or 0


def _landlock(writable: Sequence[str]) -> tuple[int, Callable[[], None] | None]:
    """The version of its interface, or 0, and what denies a process and its children every write but those."""
    if sys.platform != "linux":
        return 0, None
    try:
        from landlock import FSAccess, Ruleset, landlock_abi_version

        version = landlock_abi_version()
    except (ImportError, OSError, ValueError):  # The last is from its reading of a release such as 6.1.85+.
        return 0, None
    writes = FSAccess.all() & ~(FSAccess.EXECUTE | FSAccess.READ_FILE | FSAccess.READ_DIR | FSAccess.IOCTL_DEV)
    rules = Ruleset(writes)
    rules.allow(*filter(os.path.isdir, (*writable, _SHARED_MEMORY)))
    devices = [device for name in _DEVICES.split() for device in Path("/dev").glob(name)]
    outputs = filter(os.path.isfile, ("/dev/stdout", "/dev/stderr"))
    rules.allow(*devices, *outputs, "/proc", rules=writes & FSAccess.all_file())
    return version, rules.apply


def _end_descendants() -> None:
    """SIGTERM comes first, so that multiprocessing's tracker outlasts the others and frees their shared memory."""
    import psutil

    number = signal.SIGTERM
    while processes := psutil.Process().children(recursive=True):
        for process in processes:
            with suppress(psutil.Error):
                process.send_signal(number)
        alive = psutil.wait_procs(processes, timeout=1)[1]
        if number == signal.SIGKILL and alive == processes:  # They wait for a disk, and end when it answers.
            return
        number = signal.SIGKILL


if __name__ == "__main__":
    sys.exit(main(*(Connection(int(pipe)) for pipe in sys.argv[1:])))
