# TEMP forwarder
from memfit.estimation.forecast import *  # noqa: F403
