# TEMP forwarder
# ruff: noqa
from saved_run_checks import compare_job
