"""ZeRO-1: each device holds a share of the optimizer's state."""

from memfit.parallel.zero import ZeRO


class ZeRO1(ZeRO):
    stage = 1


STRATEGY = ZeRO1
