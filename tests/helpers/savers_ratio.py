# TEMP forwarder
# ruff: noqa
from peak_memory import peak_bytes
