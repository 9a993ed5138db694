"""People publish a run's folder, so its record holds no absolute paths. The user's own cache remembers those."""

import os
import secrets
from contextlib import suppress
from pathlib import Path

from memfit.core.storing import cache_folder


def remember(path: str) -> str:
    """The key by which `recall` finds it, which tells a reader nothing."""
    key, folder = secrets.token_hex(8), cache_folder() / "paths"  # A path's hash could be found by guessing.
    with suppress(OSError):  # Without it, `recall` still looks near the run.
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        key = next((each.name for each in folder.iterdir() if each.read_bytes() == os.fsencode(path)), key)
        (folder / key).write_bytes(os.fsencode(path))
    return key


def recall(name: str, key: str, run: Path) -> str:
    """Where it was, if it is still there. The caller checks by its fingerprint that it is the same."""
    with suppress(OSError):
        if (path := Path(os.fsdecode((cache_folder() / "paths" / key).read_bytes()))).is_absolute() and path.exists():
            return str(path)
    return near(name, run)


def near(name: str, run: Path) -> str:
    """A relative path, tried from each folder above the run's. Failing those, it is the working directory's."""
    return next((str(path.resolve()) for above in run.resolve().parents if (path := above / name).exists()), name)


def last_name(path: str) -> str:
    """With a dot, or a hub model of that name would be taken for it."""
    return f"./{Path(path).name}"


def from_here(path: Path) -> str | None:
    """As `from_pretrained` finds it from the working directory. None if that would spell out the user's home."""
    path, here, home = path.resolve(), Path.cwd(), Path.home().resolve()
    shared = next((above for above in (here, *here.parents) if path.is_relative_to(above)), None)
    if path.is_relative_to(home) and not (shared and shared.is_relative_to(home)):
        return None
    if shared is None or shared == shared.parent:  # A relative path would hide nothing, and load from fewer places.
        return str(path)
    return "./" * (shared == here) + Path(os.path.relpath(path)).as_posix()
