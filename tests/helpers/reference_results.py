# TEMP forwarder
# ruff: noqa
predict = None
