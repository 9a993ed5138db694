"""ZeRO-2: each device holds a share of the optimizer's state and of the gradients."""

from memfit.parallel.zero import ZeRO


class ZeRO2(ZeRO):
    stage = 2


STRATEGY = ZeRO2
