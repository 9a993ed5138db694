"""The libraries' download caches: the only real folders to which a script may write. Nothing here imports torch."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path


def download_caches(variables: Mapping[str, str]) -> dict[str, str]:
    """Only the libraries' own folders count: people keep their runs beside them, in ~/.cache or HF_HOME."""

    def named(name: str, default: Path) -> Path:
        return Path(variables.get(name) or default).expanduser()

    root = named("XDG_CACHE_HOME", named("HOME", Path("~")) / ".cache")
    home = named("HF_HOME", root / "huggingface")
    folders = {
        "hub": named("HF_HUB_CACHE", named("HUGGINGFACE_HUB_CACHE", home / "hub")),
        "datasets": named("HF_DATASETS_CACHE", home / "datasets"),
        "modules": named("HF_MODULES_CACHE", home / "modules"),
        "torch": named("TORCH_HOME", root / "torch") / "hub",
    }
    caches = {}
    for name, folder in folders.items():
        with suppress(OSError):  # With no folder above it, what is downloaded goes to scratch.
            folder.mkdir(exist_ok=True)
            if not Path.cwd().is_relative_to(folder.resolve()):
                caches[name] = str(folder.resolve())
    return caches
