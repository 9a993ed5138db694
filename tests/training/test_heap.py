import platform
import subprocess
import sys

import pytest

# In a process of its own, whose heap has no holes to serve these from.
STEPS = """
import resource, torch
from memfit.training.devices import keeping_freed_memory
def faults_in_a_step():
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    [bytearray(b"x") * 2**22 for _ in range(24)]
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before
with keeping_freed_memory(torch.device("cpu")):
    print([faults_in_a_step() for _ in range(2)][-1])
print([faults_in_a_step() for _ in range(2)][-1])
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="Only glibc's heap is tuned.")
@pytest.mark.slow
def test_a_step_reuses_the_pages_of_the_one_before_until_the_run_ends():
    during, after = map(int, subprocess.check_output([sys.executable, "-c", STEPS]).split())
    assert during * 10 < after
