"""Work for ranks that needs only a process group, so that they start without importing transformers."""

import os
import signal

import psutil

from memfit.parallel.ranks import join


def listening_addresses(rank_info):
    join(rank_info, "cpu")
    return [each.laddr.ip for each in psutil.Process().net_connections() if each.status == "LISTEN"]


def fail_on_last_rank(how, rank_info):
    """The others are then waiting for it."""
    ranks = join(rank_info, "cpu")
    if ranks.rank < ranks.size - 1:
        ranks.wait_for_all()
    elif how == "dies":
        os.kill(os.getpid(), signal.SIGKILL)
    raise ValueError("the last rank's own trouble")
