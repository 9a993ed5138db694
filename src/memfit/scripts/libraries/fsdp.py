"""FSDP1, and FSDP2's CPU offload."""

from typing import Any

from memfit.scripts.libraries import Script
from memfit.simulator import fsdp1, host_ops
from memfit.simulator.imports import patch


def install(_: Script) -> None:
    fsdp1.install()

    @patch("torch.distributed.fsdp._fully_shard._fsdp_api:CPUOffloadPolicy.__init__")
    def offload(original: Any, *args: Any, **kwargs: Any) -> None:
        host_ops.install()
        original(*args, **kwargs)
