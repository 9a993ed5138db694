# TEMP forwarder
from memfit.reports.render import plain_text  # noqa: F401
