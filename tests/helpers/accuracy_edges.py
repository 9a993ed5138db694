# TEMP forwarder
# ruff: noqa
from pathlib import Path
EDGES, load_edges = Path("/none"), None
