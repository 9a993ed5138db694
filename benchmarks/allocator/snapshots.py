"""Real memory snapshots, replayed request by request. It needs MEMFIT_THIRD_PARTY_FILES."""

import snapshots
from memory_errors import NO_THIRD_PARTY_FILES, THIRD_PARTY_FILES

from benchmarks.running import Lines, Options, mib, signed, table, target


def run(options: Options) -> Lines:
    if not THIRD_PARTY_FILES.is_dir():
        yield f"\nNot measured: {NO_THIRD_PARTY_FILES}."
        return
    results = snapshots.compare_all()
    rows = (
        (one.name, one.requests, one.same_address, one.same_reserved, mib(one.measured_peak_bytes), signed(one.error))
        for one in results
    )
    yield from table("Snapshots", "snapshot | requests | same address | same reserved | peak, MiB | error", rows)
    yield target("Requests at another address", sum(one.requests - one.same_address for one in results), at_most=0)
