"""A copy-on-write view of the file system, kept in a scratch folder. It needs no mount, and so no privilege.

What is written to /a/b lands in ROOT/a/b. A folder under ROOT starts as one link for each entry of the real one, so
compiled code and other programs, which are not told of the view, still find everything when they work in it.
"""

import os
import shutil
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import NamedTuple

from memfit.core.units import MIB

_MARK = "/./."  # Starts the target of our own links. Linux ignores it, and it tells them from the user's.
_KERNEL_FOLDERS = "/dev/", "/proc/", "/sys/"
_MAX_ENTRIES, _MAX_FILE_BYTES, _MAX_COPIED_BYTES = 2000, 4 * MIB, 64 * MIB


class Entry(NamedTuple):
    name: str
    """Its absolute path, as the script knows it."""
    place: str
    """Where it is, or would be."""


class Overlay:
    def __init__(self, root: str) -> None:
        self.root = root
        self._removed: set[str] = set()
        self._copied: dict[str, object] = {}
        self._packages: dict[str, Entry] = {}  # Their folders: importing transformers looks at thousands of files.
        os.makedirs(root, exist_ok=True)

    def name_of(self, place: str) -> str:
        return place[len(self.root) :] or "/" if is_within(place, self.root) else place

    def find(self, path: str, follow: bool = True) -> Entry:
        return self._find(self.name_of(path if os.path.isabs(path) else os.path.join(os.getcwd(), path)), follow)

    def holds(self, entry: Entry) -> bool:
        return is_within(entry.place, self.root)

    def is_changed(self, entry: Entry) -> bool:
        """For a file. An untouched copy has the size and time that its original had then."""
        return _stamp(entry.place) != (self._copied.get(entry.name) or _stamp(entry.name))

    def own_folder(self, name: str) -> str:
        """The folder under ROOT that stands for it, which is missing if the script would find none."""
        place, own = self._find(name, True).place, self.root + name.rstrip("/")
        self._packages.clear()
        if place != own and os.path.isdir(place):
            self.own_folder(os.path.dirname(name))
            with suppress(OSError):  # Another process has been quicker.
                os.unlink(own)
            os.makedirs(own, exist_ok=True)
            with suppress(PermissionError):  # `_find` still reaches the entries of a folder that cannot be listed.
                for each in os.listdir(place):
                    with suppress(FileExistsError):
                        os.symlink(_MARK + os.path.join(place, each), os.path.join(own, each))
        return own

    def own_entry(self, entry: Entry) -> str:
        """What to rename or remove. For a real file, that is a link to it."""
        own = os.path.join(self.own_folder(os.path.dirname(entry.name)), os.path.basename(entry.name))
        if not os.path.lexists(own) and os.path.lexists(entry.place):
            os.symlink(_MARK + entry.place, own)
        return own

    def own_file(self, entry: Entry, keeps_content: bool) -> str:
        """What to write to."""
        if os.path.isdir(entry.place):
            return self.own_folder(entry.name)
        if os.path.exists(entry.place) and not os.path.isfile(entry.place):  # A pipe or a socket holds no data.
            return entry.place
        own = self.own_entry(entry)
        if os.path.islink(own):
            os.unlink(own)
            shutil.copyfile(entry.place if keeps_content else os.devnull, own)
        return own

    def link(self, entry: Entry, own: str) -> None:
        os.symlink(_MARK + entry.place, own)

    def hide(self, name: str) -> None:
        self._removed.add(name)

    def copy_tree(self, folder: str, is_left_out: Callable[[str], bool]) -> None:
        """Its nearest folders and small files, so that code which is not told of the view can write there too."""
        folders, entries, copied_bytes = deque([folder]), 0, 0
        while folders:
            with suppress(OSError), os.scandir(name := folders.popleft()) as scan:
                listed = [each for each, _ in zip(scan, range(_MAX_ENTRIES - entries + 1), strict=False)]
                if entries + len(listed) > _MAX_ENTRIES:
                    continue
                entries += len(listed)
                self.own_folder(name)
                for each in listed:
                    if each.is_symlink() or is_left_out(each.path) or not os.path.islink(own := self.root + each.path):
                        continue
                    size_bytes = each.stat().st_size
                    if each.is_dir():
                        folders.append(each.path)
                    elif each.is_file() and size_bytes <= min(_MAX_FILE_BYTES, _MAX_COPIED_BYTES - copied_bytes):
                        os.replace(shutil.copy2(each.path, f"{own}.copy-{os.getpid()}"), own)
                        self._copied[each.path] = _stamp(own)
                        copied_bytes += size_bytes

    def written(self) -> Iterator[str]:
        for folder, _, files in os.walk(self.root):
            for place in (os.path.join(folder, file) for file in sorted(files)):
                if not os.path.islink(place) and self.is_changed(entry := Entry(self.name_of(place), place)):
                    yield entry.name

    def _find(self, path: str, follow: bool) -> Entry:
        head, tail = os.path.split(path)
        if head == path:
            return Entry("/", self.root)
        folder = self._packages.get(head) or self._find(head, True)
        if "-packages" in head:
            self._packages[head] = folder
        if tail in ("", "."):
            return folder
        if tail == "..":
            return self._find(os.path.dirname(folder.name), True)
        name, place = f"{folder.name.rstrip('/')}/{tail}", f"{folder.place}/{tail}"
        if is_the_kernels(name):
            return Entry(name, name)
        if (target := _target(place)).startswith(_MARK):
            target = _target(place := target.removeprefix(_MARK))
        elif place != name and not os.path.lexists(place) and self._is_real(name):
            target = _target(place := name)
        if target and follow:
            return self._find(self.name_of(os.path.join(folder.name, target)), True)
        return Entry(name, place)

    def _is_real(self, name: str) -> bool:
        return os.path.lexists(name) and not any(is_within(name, each) for each in tuple(self._removed))


def is_within(path: str, folder: str) -> bool:
    return path.startswith(folder) and path[len(folder) : len(folder) + 1] in ("", "/")


def is_the_kernels(name: str) -> bool:
    return name.startswith(_KERNEL_FOLDERS) and not is_within(name, "/dev/shm")


def _target(path: str) -> str:
    try:
        return os.readlink(path)
    except OSError:
        return ""


def _stamp(path: str) -> tuple[int, int] | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns
