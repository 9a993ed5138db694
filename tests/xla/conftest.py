import os
from importlib.util import find_spec

import pytest

# Before anything imports torch_xla, whose search for a TPU can ask a cloud's metadata service.
os.environ |= {"PJRT_DEVICE": "CPU", "TPU_SKIP_MDS_QUERY": "1"}
# The graphs run a few times each, so nearly all the time goes into compiling them.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true")


@pytest.fixture(autouse=True)
def _needs_torch_xla(monkeypatch):
    if find_spec("torch_xla") is None:
        pytest.skip("torch_xla needs its own release of torch: `make test-xla` runs these")
    monkeypatch.setattr("memfit.api.train._warm_up_simulator", lambda: None)
