"""The process between memfit's and the script's. It confines the script, and ends all that the script has started.

It is run by its path, on memfit's interpreter: the script's may have neither landlock nor psutil. It outlives a memfit
that is killed, and then removes memfit's temporary folders too.
"""

import ctypes
import os
import pickle
import shutil
import signal
import subprocess
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

START_FILE, STATUS_FILE, LANDLOCK_FILE = "start", "status", "landlock"
END_SIGNAL = signal.SIGUSR1

_PR_SET_CHILD_SUBREAPER = 36  # linux/prctl.h
_SHARED_MEMORY = "/dev/shm"  # Semaphores, and the batches of a DataLoader's workers.
_DEVICES = "null zero full tty ptmx pts nvidia* kfd dri"  # A script may ask nvidia-smi or rocm-smi about the machine.


def main(folder: Path) -> None:
    words, variables, caches, own_folders, parent_id = pickle.loads((folder / START_FILE).read_bytes())
    signals: list[int] = []
    for number in (END_SIGNAL, signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda number, _: signals.append(number))
    if sys.platform == "linux":  # A process whose parent ends then becomes ours, even one that has left the session.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    version, confine = _landlock([*caches, *own_folders])
    (folder / LANDLOCK_FILE).write_text(str(version))
    status: int | OSError | None = None
    try:
        process = subprocess.Popen(words, env=variables, preexec_fn=confine)
        os.setpgid(0, 0)  # The script keeps the terminal, and a signal to memfit's group spares this process.
        while status is None and END_SIGNAL not in signals and os.getppid() == parent_id:
            with suppress(subprocess.TimeoutExpired):
                status = process.wait(timeout=0.1)
    except OSError as error:
        status = error
    finally:
        _end_descendants()
    (folder / STATUS_FILE).write_bytes(pickle.dumps(status))
    if os.getppid() != parent_id:
        for each in own_folders:
            shutil.rmtree(each, ignore_errors=True)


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
    main(Path(sys.argv[1]))
