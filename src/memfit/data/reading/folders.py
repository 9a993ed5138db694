"""The files of a folder: those that hold data, in a fixed order, and of one split."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from memfit.core.errors import InputError
from memfit.data.reading.files import format_suffix
from memfit.data.reading.formats import TABLE_SUFFIXES
from memfit.data.reading.pictures import IMAGE_SUFFIXES
from memfit.data.reading.splits import Role, Split, choose_role, exact_role, role_in, spaced

_HIDDEN = re.compile(r"\..*|~\$.*|__macosx|__pycache__", re.IGNORECASE)
_NOT_DATA = re.compile(
    r"_success|thumbs\.db|desktop\.ini|(readme|licen[cs]e)(\.(md|txt|rst))?"
    r"|(dataset_infos?|dataset_dict|state)\.json|cache-\w+\.arrow",
    re.IGNORECASE,
)
_RUN_RECORDS = (".memfit.lock", "memfit.json", "checkpoint-*/memfit.json")
_FILLERS = {"of", "v", "set", "data", "dataset", "split", "file", "part", "shard", "matched", "mismatched"}
_PAGES = (".md", ".rst", ".html")


class Selection(NamedTuple):
    root: Path
    """What the class folders lie in, if there are any."""
    files: list[Path]
    role: Role | None = None
    held_out: Role | None = None
    unplaced: tuple[Path, ...] = ()
    """Files that belong to no split, beside others that do."""


def select(folder: Path, split: Split, is_legacy: bool) -> Selection:
    files = list(_walk(folder, frozenset(), is_legacy))
    if not files:
        raise InputError(f"{folder} is an empty folder. Put the data in it, or give another.")
    while len(tops := {file.relative_to(folder).parts[0] for file in files}) == 1:
        inner = folder / tops.pop()  # Unpacking an archive leaves one folder around the rest.
        if exact_role(inner.name) or not inner.is_dir() or all(file.parent == inner for file in files):
            break
        folder = inner
    splits = {} if is_legacy else _split_folders(folder, files)
    roles = _roles_by_folder(folder, files) or {
        file: role for file in files for parent in file.parents if (role := splits.get(parent))
    }
    if not roles and not _are_pages(files, is_legacy):
        roles = _roles_by_name(files, is_legacy)
        if not is_legacy:
            _refuse_unclear_roles(folder, files, roles)
    if not is_legacy:
        _refuse_unclear_folders(folder, [file for file in files if not roles or roles.get(file) == "train"])
    role = choose_role(roles.values(), split)
    if role is None and (not roles or split == "evaluation"):
        return Selection(folder, files)
    if role is None:
        raise InputError(
            f"{folder} has no train split. Give the file or the folder inside it that is to be trained on."
        )
    chosen = [file for file in files if roles.get(file) == role]
    tops = {file.relative_to(folder).parts[0] for file in chosen}
    root = folder / top if len(tops) == 1 and exact_role(top := tops.pop()) and (folder / top).is_dir() else folder
    if root == folder:
        root = next((one for one in sorted(splits) if all(one in file.parents for file in chosen)), folder)
    unplaced = tuple(file for file in files if file not in roles)
    return Selection(root, chosen, role, choose_role(roles.values(), "evaluation"), unplaced)


def main_files(files: list[Path]) -> tuple[str, list[Path]]:
    """Whether the folder is one of images, tables or texts, and those files."""
    groups: dict[str, list[Path]] = {"tables": [], "images": [], "texts": []}
    for file in files:
        suffix = format_suffix(file)
        groups["images" if suffix in IMAGE_SUFFIXES else "tables" if suffix in TABLE_SUFFIXES else "texts"].append(file)
    sort = max(groups, key=lambda sort: len(groups[sort]))
    metadata = [file for file in groups["tables"] if file.name.lower().startswith("metadata.")]
    is_flat = len({file.parent for file in groups["images"]}) == 1
    if len(groups["images"]) == len(groups[sort]) and (metadata or (sort == "images" and is_flat and groups["tables"])):
        return "tables of images", metadata or groups["tables"]
    return sort, groups[sort]


def _walk(folder: Path, above: frozenset[Path], is_legacy: bool) -> Iterator[Path]:
    if folder.resolve() in above:  # A link back up.
        return
    try:
        entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
    except OSError as error:
        raise InputError(f"{folder} cannot be read: {error.strerror}.") from error
    for entry in entries:
        # A folder `license` is a class, and `datasets` writes its state.json only beside Arrow files.
        may_be_data = entry.is_dir() or (entry.name.lower() == "state.json" and not any(folder.glob("*.arrow")))
        if _HIDDEN.fullmatch(entry.name) or (_NOT_DATA.fullmatch(entry.name) and (is_legacy or not may_be_data)):
            continue
        if entry.is_dir():
            if not is_legacy and any(any(Path(entry.path).glob(record)) for record in _RUN_RECORDS):
                continue  # An --output inside the data.
            yield from _walk(Path(entry.path), above | {folder.resolve()}, is_legacy)
        elif entry.is_file() or not Path(entry.path).exists():  # A broken link is reported when it is read.
            yield Path(entry.path)


def _roles_by_folder(folder: Path, files: list[Path]) -> dict[Path, Role]:
    paths = {file: file.relative_to(folder).parts for file in files}
    tops = {parts[0] for parts in paths.values() if len(parts) > 1}
    roles = {file: role for file, parts in paths.items() if len(parts) > 1 and (role := exact_role(parts[0]))}
    # Beside `bus` and `car`, a folder `train` of images is a class.
    is_split = len(set(roles.values())) > 1 or len(tops) == 1 or any(len(paths[file]) > 2 for file in roles)
    return roles if is_split and ("train" in roles.values() or all(map(exact_role, tops))) else {}


def _split_folders(folder: Path, files: list[Path]) -> dict[Path, Role]:
    """`seg_train` beside `seg_test`, or `en/train` and `de/test`, but not `bullet_train` and `test_tube`."""
    alike: dict[object, dict[Path, Role]] = {}
    for inner in _folders(folder, files):
        if role := role_in(spaced(inner.name)):
            alike.setdefault((len(inner.parts), _subject(inner)), {})[inner] = role
    groups = [group for group in alike.values() if {"train"} < set(group.values())]
    return {inner: role for group in groups for inner, role in group.items()}


def _refuse_unclear_folders(folder: Path, training: list[Path]) -> None:
    """Deeper down among texts and images, `test` is a class or a chapter."""
    folders, are_tables = _folders(folder, training), bool(training) and main_files(training)[0] == "tables"
    places = [place for place in (*sorted(folders), *training) if are_tables or place.parent == folder]
    for inner in filter(folders.__contains__, places):
        if (role := role_in(spaced(inner.name))) in (None, "train"):
            continue
        if any(_subject(inner) <= _subject(other) for other in places if not other.is_relative_to(inner)):
            raise InputError(
                f"{inner} may be the {role} split, or data to train on. To hold it out, call it {role} and put the "
                "rest in a folder train beside it. To train on it, give it a name that is no split's."
            )


def _folders(folder: Path, files: list[Path]) -> set[Path]:
    parents = {file.parent for file in files}
    return {one for parent in parents for one in (parent, *parent.parents) if folder in one.parents}


def _are_pages(files: list[Path], is_legacy: bool) -> bool:
    """A manual's `training.md` and `evaluation.md` are no splits, where it has other pages."""
    are_pages = all(file.suffix in _PAGES and file.stem.lower() != "train" for file in files)
    return are_pages and not is_legacy and not all(role_in(spaced(file.name)) for file in files)


def _roles_by_name(files: list[Path], is_legacy: bool) -> dict[Path, Role]:
    """Not for a library in which one book is `the-great-train-robbery.txt`."""
    sort, main = main_files(files)
    named = [file for file in files if format_suffix(file) not in IMAGE_SUFFIXES]
    roles = {file: role for file in named if (role := role_in(file.name if is_legacy else spaced(file.name)))}
    exact = {file: role for file, role in roles.items() if _is_named_exactly(file)}
    if sort == "images":
        return {}
    if "train" not in roles.values():
        others = {file: exact.get(file, "train") for file in main}
        return others if sort == "tables" and exact and "train" in others.values() else {}
    is_split = all(file in roles for file in main) or (len(main) < 20 and "train" in exact.values())
    return roles if is_split or (sort == "tables" and len(set(roles.values())) > 1) else {}


def _refuse_unclear_roles(folder: Path, files: list[Path], roles: dict[Path, Role]) -> None:
    """`reviews_test.csv` is a split of `reviews.csv`, but `blood_test_notes.csv` is none of `train.csv`."""
    sort, main = main_files(files)
    named = {file: role for file in main if (role := role_in(spaced(file.name))) and role != "train"}
    subjects = {_subject(file) for file in main if file not in named}
    for file, role in named.items():
        is_held_out = roles.get(file, "train") != "train"
        looks_held_out = any(_subject(file) <= subject for subject in subjects)
        is_example = sort == "images" or (sort == "texts" and file.parent != folder and not is_held_out)
        if is_held_out != looks_held_out and not is_example and not (is_held_out and _is_named_exactly(file)):
            raise InputError(
                f"{file} may be the {role} split, or data to train on. Rename it: {role}{file.suffix} to hold it out, "
                f"or a name such as train-2{file.suffix} to train on it. Or give --data and --eval-data a file each."
            )


def _subject(file: Path) -> frozenset[str]:
    """The words of its name that say neither its split nor its number."""
    suffix = re.escape(format_suffix(file) or "/")
    name = spaced(re.sub(rf"(?i)[0-9a-f]{{16,}}|{suffix}.*", "", file.name))
    return frozenset(word for word in re.findall(r"[^\W\d_]+", name) if not exact_role(word)) - _FILLERS


def _is_named_exactly(file: Path) -> bool:
    return any(map(exact_role, file.name.split(".")[:2]))
