"""The limits that `ulimit -v` and `ulimit -d` put on a process's memory, as shared clusters do."""

import errno
import re
import sys

from memfit.core.errors import MemfitError, summarise
from memfit.core.units import format_bytes

# c10/core/impl/alloc_cpu.cpp, strerror, C++, the dynamic loader, and a thread's stack.
_REFUSED = re.compile(
    "can't allocate memory|Cannot allocate memory|std::bad_alloc|failed to map segment|can't start new thread"
)


def limit_bytes(flag: str) -> int | None:
    """`flag` is ulimit's: `-v` or `-d`. Only Linux enforces them on mapped memory."""
    if sys.platform != "linux":
        return None
    import resource  # Windows has none.

    soft, _ = resource.getrlimit({"-v": resource.RLIMIT_AS, "-d": resource.RLIMIT_DATA}[flag])
    return None if soft == resource.RLIM_INFINITY else soft


def limit_advice() -> str:
    """A sentence that starts with a space, or nothing if there is no limit."""
    limits = [f"`ulimit {flag}` to {format_bytes(size)}" for flag in ("-v", "-d") if (size := limit_bytes(flag))]
    return f" Its memory is limited by {' and by '.join(limits)}. Raise that, or run memfit elsewhere." * bool(limits)


def host_memory_error(error: BaseException | None) -> MemfitError | None:
    """What to say instead, if an error or one that caused it is this machine's refusal of memory."""
    while error is not None:
        is_refusal = isinstance(error, MemoryError) or getattr(error, "errno", None) == errno.ENOMEM
        if is_refusal or (isinstance(error, (RuntimeError, ImportError, OSError)) and _REFUSED.search(str(error))):
            return MemfitError(
                f"This machine refused memory to memfit's process, which says nothing of whether the job fits the "
                f"card. {summarise(error)}{limit_advice() or ' Free some RAM, or run memfit elsewhere.'}"
            )
        error = error.__cause__
    return None
