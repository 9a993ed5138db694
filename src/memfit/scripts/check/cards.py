# TEMP forwarder
from memfit.scripts.check.simulation import choose_device as choose_device
