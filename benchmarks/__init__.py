"""memfit's benchmarks: `python -m benchmarks`, from the root of a checkout."""

import os
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]

# This checkout's memfit runs even if none is installed. Worker processes find the same modules.
_FOLDERS = [str(ROOT / "src"), str(ROOT / "tests" / "helpers"), str(ROOT)]
sys.path[:0] = _FOLDERS
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [*_FOLDERS, os.environ.get("PYTHONPATH")]))
