"""ZeRO-3: each device holds a share of every weight too, and gathers one module at a time."""

from memfit.parallel.zero import ZeRO


class ZeRO3(ZeRO):
    stage = 3
    splits_model = shards_weights = True


STRATEGY = ZeRO3
