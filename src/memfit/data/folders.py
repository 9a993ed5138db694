"""The files of a folder: those that hold data, in a fixed order, and which split each belongs to."""

import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Literal, NamedTuple

from memfit.core.errors import InputError
from memfit.data.files import IMAGE_SUFFIXES, TABLE_SUFFIXES, format_suffix

SplitName = Literal["train", "validation", "test"]

_SPLITS: dict[str, SplitName] = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev", "eval", "evaluation"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}
_HIDDEN = re.compile(r"\..*|~\$.*|__macosx|__pycache__", re.IGNORECASE)
_NOT_DATA = re.compile(
    r"_success|thumbs\.db|desktop\.ini|(readme|licen[cs]e)(\.(md|txt|rst))?"
    r"|(dataset_infos?|dataset_dict|state)\.json|cache-\w+\.arrow",
    re.IGNORECASE,
)
_RUN_RECORDS = (".memfit.lock", "memfit.json", "checkpoint-*/memfit.json")
_FILLERS = {"of", "v", "set", "data", "dataset", "split", "file", "part", "shard", "matched", "mismatched"}
_PAGES = (".md", ".rst", ".html")


def exact_split(name: str) -> SplitName | None:
    return _SPLITS.get(name.lower())


def split_in(name: str) -> SplitName | None:
    """By a word of the name, as in `wiki.valid.raw`, `train-00000-of-00002.parquet` or `test_sft`."""
    return next((_SPLITS[word] for word in re.findall(r"[a-z]+", name.lower()) if word in _SPLITS), None)


def choose_split(present: Iterable[SplitName], is_evaluation: bool) -> SplitName | None:
    wanted: tuple[SplitName, ...] = ("validation", "test") if is_evaluation else ("train",)
    return min(set(present) & set(wanted), key=wanted.index, default=None)


def _spaced(name: str) -> str:
    """With the split of `trainData`, `devset` or `hold_out` as a word of its own."""
    name = re.sub(r"hold.?out|held.?out", "test", re.sub(r"(?=[A-Z][a-z])", " ", name).lower())
    return re.sub(r"(data|set|split|file)s?", r" \1 ", name)


def _split_of(path: Path) -> SplitName | None:
    return split_in(_spaced(path.name))


class Selection(NamedTuple):
    root: Path
    """What the class folders lie in, if there are any."""
    files: list[Path]
    split: SplitName | None = None
    held_out: SplitName | None = None
    unplaced: tuple[Path, ...] = ()
    """Files that belong to no split, beside others that do."""


def select(folder: Path, is_evaluation: bool, is_legacy: bool) -> Selection:
    files = list(_walk(folder, frozenset(), is_legacy))
    if not files:
        raise InputError(f"{folder} is an empty folder. Put the data in it, or give another.")
    while len(tops := {file.relative_to(folder).parts[0] for file in files}) == 1:
        inner = folder / tops.pop()  # Unpacking an archive leaves one folder around the rest.
        if exact_split(inner.name) or not inner.is_dir() or all(file.parent == inner for file in files):
            break
        folder = inner
    split_folders = {} if is_legacy else _find_split_folders(folder, files)
    splits = _splits_by_folder(folder, files) or {
        file: split for file in files for parent in file.parents if (split := split_folders.get(parent))
    }
    if not splits and not _are_pages(files, is_legacy):
        splits = _splits_by_name(files, is_legacy)
        if not is_legacy:
            _refuse_unclear_splits(folder, files, splits)
    if not is_legacy:
        _refuse_unclear_folders(folder, [file for file in files if not splits or splits.get(file) == "train"])
    split = choose_split(splits.values(), is_evaluation)
    if split is None and (not splits or is_evaluation):
        return Selection(folder, files)
    if split is None:
        raise InputError(f"{folder} has no train split. Give the file or the folder inside it to train on.")
    chosen = [file for file in files if splits.get(file) == split]
    tops = {file.relative_to(folder).parts[0] for file in chosen}
    root = folder / top if len(tops) == 1 and exact_split(top := tops.pop()) and (folder / top).is_dir() else folder
    if root == folder:
        root = next((one for one in sorted(split_folders) if all(one in file.parents for file in chosen)), folder)
    unplaced = tuple(file for file in files if file not in splits)
    return Selection(root, chosen, split, choose_split(splits.values(), is_evaluation=True), unplaced)


def main_files(files: list[Path]) -> tuple[str, list[Path]]:
    """Whether the folder is one of images, tables or texts, and those files."""
    groups: dict[str, list[Path]] = {"tables": [], "images": [], "texts": []}
    for file in files:
        suffix = format_suffix(file)
        groups["images" if suffix in IMAGE_SUFFIXES else "tables" if suffix in TABLE_SUFFIXES else "texts"].append(file)
    content = max(groups, key=lambda content: len(groups[content]))
    metadata = [file for file in groups["tables"] if file.name.lower().startswith("metadata.")]
    is_flat = len({file.parent for file in groups["images"]}) == 1
    has_list = metadata or (content == "images" and is_flat and groups["tables"])
    if has_list and len(groups["images"]) == len(groups[content]):
        return "tables of images", metadata or groups["tables"]
    return content, groups[content]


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


def _splits_by_folder(folder: Path, files: list[Path]) -> dict[Path, SplitName]:
    paths = {file: file.relative_to(folder).parts for file in files}
    tops = {parts[0] for parts in paths.values() if len(parts) > 1}
    splits = {file: split for file, parts in paths.items() if len(parts) > 1 and (split := exact_split(parts[0]))}
    # Beside `bus` and `car`, a folder `train` of images is a class.
    is_split = len(set(splits.values())) > 1 or len(tops) == 1 or any(len(paths[file]) > 2 for file in splits)
    return splits if is_split and ("train" in splits.values() or all(map(exact_split, tops))) else {}


def _find_split_folders(folder: Path, files: list[Path]) -> dict[Path, SplitName]:
    """`seg_train` beside `seg_test`, or `en/train` and `de/test`, but not `bullet_train` and `test_tube`."""
    alike: dict[object, dict[Path, SplitName]] = {}
    for inner in _folders(folder, files):
        if split := _split_of(inner):
            alike.setdefault((len(inner.parts), _subject(inner)), {})[inner] = split
    groups = [group for group in alike.values() if {"train"} < set(group.values())]
    return {inner: split for group in groups for inner, split in group.items()}


def _refuse_unclear_folders(folder: Path, training: list[Path]) -> None:
    """Deeper down among texts and images, `test` is a class or a chapter."""
    folders, are_tables = _folders(folder, training), bool(training) and main_files(training)[0] == "tables"
    places = [place for place in (*sorted(folders), *training) if are_tables or place.parent == folder]
    for inner in filter(folders.__contains__, places):
        if (split := _split_of(inner)) in (None, "train"):
            continue
        if any(_subject(inner) <= _subject(other) for other in places if not other.is_relative_to(inner)):
            raise InputError(
                f"{inner} may be the {split} split, or data to train on. To hold it out, call it {split} and put the "
                "rest in a folder train beside it. To train on it, give it a name that does not name a split."
            )


def _folders(folder: Path, files: list[Path]) -> set[Path]:
    parents = {file.parent for file in files}
    return {one for parent in parents for one in (parent, *parent.parents) if folder in one.parents}


def _are_pages(files: list[Path], is_legacy: bool) -> bool:
    """A manual's `training.md` and `evaluation.md` are not splits, where it has other pages."""
    are_pages = all(file.suffix in _PAGES and file.stem.lower() != "train" for file in files)
    return are_pages and not is_legacy and not all(_split_of(file) for file in files)


def _splits_by_name(files: list[Path], is_legacy: bool) -> dict[Path, SplitName]:
    """Not for a library in which one book is `the-great-train-robbery.txt`."""
    content, main = main_files(files)
    named = [file for file in files if format_suffix(file) not in IMAGE_SUFFIXES]
    splits = {file: split for file in named if (split := split_in(file.name) if is_legacy else _split_of(file))}
    exact = {file: split for file, split in splits.items() if _is_named_exactly(file)}
    if content == "images":
        return {}
    if "train" not in splits.values():
        others = {file: exact.get(file, "train") for file in main}
        return others if content == "tables" and exact and "train" in others.values() else {}
    is_split = all(file in splits for file in main) or (len(main) < 20 and "train" in exact.values())
    return splits if is_split or (content == "tables" and len(set(splits.values())) > 1) else {}


def _refuse_unclear_splits(folder: Path, files: list[Path], splits: dict[Path, SplitName]) -> None:
    """`reviews_test.csv` is a split of `reviews.csv`, but `blood_test_notes.csv` is not one of `train.csv`."""
    content, main = main_files(files)
    named = {file: split for file in main if (split := _split_of(file)) and split != "train"}
    subjects = {_subject(file) for file in main if file not in named}
    for file, split in named.items():
        is_held_out = splits.get(file, "train") != "train"
        looks_held_out = any(_subject(file) <= subject for subject in subjects)
        is_example = content == "images" or (content == "texts" and file.parent != folder and not is_held_out)
        if is_held_out != looks_held_out and not is_example and not (is_held_out and _is_named_exactly(file)):
            raise InputError(
                f"{file} may be the {split} split, or data to train on. Rename it {split}{file.suffix} to hold it out, "
                f"or a name such as train-2{file.suffix} to train on it. Or give --data and --eval-data a file each."
            )


def _subject(file: Path) -> frozenset[str]:
    """The words of its name that say neither its split nor its number."""
    suffix = re.escape(format_suffix(file) or "/")
    name = _spaced(re.sub(rf"(?i)[0-9a-f]{{16,}}|{suffix}.*", "", file.name))
    return frozenset(word for word in re.findall(r"[^\W\d_]+", name) if not exact_split(word)) - _FILLERS


def _is_named_exactly(file: Path) -> bool:
    return any(map(exact_split, file.name.split(".")[:2]))
