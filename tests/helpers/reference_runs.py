# TEMP forwarder
# ruff: noqa
from pathlib import Path
RUNS_FILE, ABSENT, load_runs = Path("/none"), "moved to tests/accuracy", None
