# TEMP forwarder
# ruff: noqa
from small_configs import small_case
