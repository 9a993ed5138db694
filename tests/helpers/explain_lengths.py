# TEMP forwarder
# ruff: noqa
from memory_errors import predicted_message as complaint
