"""Stand-ins for compiled CUDA extensions, which cannot run on the simulated GPU and need not be installed.

A module here stands in for one package, and lists the names that it serves in `__all__`. `packages.py` says when an
import gets it, and `tables.py` how it describes its kernels.
"""

from memfit.simulator.extensions import custom_ops, deepspeed_ops, huggingface, packages


def install() -> None:
    packages.install()
    huggingface.install()
    custom_ops.install()
    deepspeed_ops.install()
