# TEMP forwarder
# ruff: noqa
from snapshots import summed_peaks
