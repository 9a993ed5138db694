"""The output folder: claim it, add and rotate checkpoints, and publish the final model."""

import dataclasses
import json
import math
import os
import re
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import filelock
from safetensors import SafetensorError

from memfit.core.errors import InputError, MemfitError
from memfit.parallel.ranks import ALONE, Ranks
from memfit.training.checkpoints.files import OPTIMIZER_PREFIX
from memfit.training.checkpoints.record import RECORD_FILE, Damaged, Record, file_checksum
from memfit.training.logs import METRICS_FILE, TENSORBOARD_FOLDER, is_own_log

BASE_FOLDER = "base"
_LOCK, _PARTIAL = ".memfit.lock", ".memfit-partial-"
_REPLACEMENT = "memfit-replacement"
"""Under --overwrite a run works in this folder, and the old model stays whole until the new one is."""
MOVING_IN = _READY, _MOVING = ".memfit-ready", ".memfit-moving"
"""The names of a whole replacement while the old files are moved out, and while its own are moved in."""
_DIVERGED = ".memfit-diverged"
_LITTER = {_LOCK, ".DS_Store", "Thumbs.db", "desktop.ini", ".gitkeep", "lost+found"}
_BEFORE_A_CHECKPOINT = {METRICS_FILE, TENSORBOARD_FOLDER, BASE_FOLDER, _DIVERGED}
_CHECKPOINT = re.compile(r"checkpoint-(\d+)")
_DAMAGED = ".damaged"
_WEIGHTS = r"(adapter_|pytorch_)?model(-\d+(-of-\d+)?)?\.(safetensors|bin)"
# Left beside a new model, any of these would be loaded in its place, or as part of its tokenizer.
_MODEL_FILE = re.compile(
    rf"(adapter_|generation_)?config\.json|{_WEIGHTS}(\.index\.json)?"
    r"|(tokenizer(_config)?|special_tokens_map|added_tokens|(pre)?processor_config)\.json"
    r"|chat_template\.(jinja|json)|additional_chat_templates"
)


def checkpoints_in(folder: Path) -> list[Path]:
    """Oldest first."""
    found = (path for path in folder.glob("checkpoint-*") if _CHECKPOINT.fullmatch(path.name) and path.is_dir())
    return sorted(found, key=step_of)


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.partition("-")[2])


def checkpoints_to_resume(output: Path) -> list[Path]:
    """Those of the run that --resume would go on with."""
    return checkpoints_in(output / _REPLACEMENT) or checkpoints_in(output)


class OutputFolder:
    """Only the first rank changes it. The others write their pieces of a checkpoint where `staging` says."""

    def __init__(self, root: Path, ranks: Ranks = ALONE, takes_resume: bool = True) -> None:
        self.root, self._ranks, self._takes_resume = root, ranks, takes_resume
        self.path = root
        """Where the run's files are for now."""

    @contextmanager
    def claimed(self, resume: bool, overwrite: bool) -> Iterator[None]:
        """Nothing in it changes before `begin`, and a folder that was made for nothing is removed again."""
        with ExitStack() as claim:
            self._ranks.on_first(lambda: claim.enter_context(self._locked(resume, overwrite)))
            if self._ranks.any(not (self.root / _LOCK).exists()):
                raise InputError(f"--output: {self.root} is not one folder on every machine. Give one that they share.")
            if self._ranks.on_first(lambda: self._is_replacing(resume, overwrite)):
                self.path = self.root / _REPLACEMENT
            yield

    @contextmanager
    def _locked(self, resume: bool, overwrite: bool) -> Iterator[None]:
        is_new = not self.root.exists()
        try:
            self.root.mkdir(parents=True, exist_ok=True)
            lock = filelock.FileLock(self.root / _LOCK, timeout=0)
            lock.acquire()
        except filelock.Timeout:
            raise InputError(f"Another run is using {self.root}. Wait for it, or give another --output.") from None
        except OSError as error:
            raise InputError(f"--output: {self.root} cannot be used as a folder: {error.strerror}.") from None
        try:
            self._move_in()
            self._sweep()
            self._require_room(resume, overwrite)
            yield
        finally:
            self._sweep()
            with suppress(OSError):
                (self.root / _LOCK).unlink()
            lock.release()
            with suppress(OSError):
                if is_new:
                    self.root.rmdir()

    def _is_replacing(self, resume: bool, overwrite: bool) -> bool:
        return (self.root / _REPLACEMENT).exists() if resume else overwrite and bool(self._files_of_a_run())

    def begin(self, steps_done: int) -> None:
        if self.path != self.root and not steps_done:
            self._remove(self.path)
            self.path.mkdir()
        self._set_aside_after(steps_done)

    def finish(self) -> None:
        """The run has taken all its steps, and published its model."""
        if self.path != self.root:
            self._ranks.on_first(lambda: self.replace_with(self.path))
            self.path = self.root

    def advice(self, remedy: str) -> str:
        """How to go on after a failure. `remedy` is what to do first, as the start of a sentence."""
        if self._takes_resume and (whole := checkpoints_in(self.path)):
            return f"{whole[-1]} is whole. {remedy}, then add --resume."
        return f"{remedy}, and start again."

    @property
    def has_diverged(self) -> bool:
        """Since its last checkpoint."""
        return (self.path / _DIVERGED).exists()

    def mark_diverged(self) -> None:
        with suppress(OSError):
            (self.path / _DIVERGED).touch()

    def latest(self, note: Callable[[str], None]) -> tuple[Path, Record] | None:
        """The last whole checkpoint."""
        candidates = checkpoints_in(self.path)
        for path in reversed(candidates):
            try:
                record = Record.read(path)
                record.verify(path)
            except Damaged as damage:
                note(f"{path} is damaged: {damage}. Falling back to the checkpoint before it.")
            else:
                self._require_own_files(candidates)
                return path, record
        if candidates:
            raise InputError(f"No checkpoint in {self.path} is whole. --overwrite, without --resume, starts again.")
        return None

    def _require_own_files(self, checkpoints: list[Path]) -> None:
        """The user or another tool may have saved files here since, which the run's would replace."""
        written: set[tuple[str, str]] = set()
        for folder in (self.path, *checkpoints):
            with suppress(Damaged):
                written |= Record.read(folder).files.items()
        names = {name for name, _ in written}
        for path in self.path.iterdir():
            is_replaced = path.is_file() and (path.name in names or re.fullmatch(_WEIGHTS, path.name))
            is_trainers = path in checkpoints and (path / "trainer_state.json").exists()
            if is_trainers or (is_replaced and (path.name, file_checksum(path)) not in written):
                raise InputError(f"{path} is not as this run wrote it, and --resume would replace it. Move it away.")

    def _set_aside_after(self, step: int) -> None:
        """Damaged checkpoints may still be worth something to their owner."""
        for path in checkpoints_in(self.path):
            if step_of(path) > step:
                aside = path.with_name(path.name + _DAMAGED)
                self._remove(aside)
                path.rename(aside)

    @contextmanager
    def staging(self, name: str) -> Iterator[Path]:
        """A folder to write into, which `commit` gives its real name."""
        partial = self._partial(name)
        try:
            partial.mkdir(exist_ok=True)
            yield partial
        except (OSError, SafetensorError) as error:
            if self._ranks.is_first:
                shutil.rmtree(partial, ignore_errors=True)
            reason = getattr(error, "strerror", None) or error
            raise MemfitError(
                f"{name} cannot be written in {self.root}: {reason}. {self.advice('Make room')}"
            ) from error

    def commit(self, name: str) -> None:
        _settle(self._partial(name))
        self._remove(self.path / name)
        self._partial(name).rename(self.path / name)
        _sync(self.path)

    def add_checkpoint(self, record: Record, write: Callable[[Path], None]) -> None:
        """Every rank calls it. The checkpoint gets its name only when all of them have written."""
        name = f"checkpoint-{record.step}"
        with self.staging(name) as partial:
            write(partial)
            self._ranks.wait_for_all()
            if self._ranks.is_first:
                files = {path.relative_to(partial).as_posix(): file_checksum(path) for path in _files_in(partial)}
                (partial / RECORD_FILE).write_text(dataclasses.replace(record, files=files).text())
                self.commit(name)
                self._commit_base()
                (self.path / _DIVERGED).unlink(missing_ok=True)

    def require_room_for_base(self) -> None:
        if (base := self.root / BASE_FOLDER).exists() and base not in self._files_of_a_run():
            raise InputError(f"The adapters' base is to be saved in {base}, which is no run's. Give another --output.")

    def _commit_base(self) -> None:
        """It waits for a checkpoint, so that a run that fails before one leaves only its log."""
        if self._partial(BASE_FOLDER).exists():
            self.commit(BASE_FOLDER)

    def best(self) -> Path | None:
        """By the loss in evaluation."""
        losses = {}
        for path in checkpoints_in(self.path):
            with suppress(Damaged):
                if math.isfinite(loss := Record.read(path).evaluation_loss):
                    losses[path] = loss
        return min(losses, key=losses.__getitem__, default=None)

    def rotate(self, limit: int) -> None:
        newest_first = [path for path in reversed(checkpoints_in(self.path)) if (path / RECORD_FILE).exists()]
        always_kept = {newest_first[0], self.best() or newest_first[0]}
        others = [path for path in newest_first if path not in always_kept]
        for path in others[max(limit - len(always_kept), 0) :]:
            self._remove(path)

    def publish(self, checkpoint: Path) -> None:
        """Copy its model to the top of the folder. Each file arrives whole, and the config last."""
        with self.staging("model") as partial:
            self._commit_base()
            model_files = [path for path in checkpoint.iterdir() if not path.name.startswith(OPTIMIZER_PREFIX)]
            for path in model_files:
                (shutil.copytree if path.is_dir() else shutil.copyfile)(path, partial / path.name)
                _sync(partial / path.name)
            self._empty_into(partial, self.path)

    def replace_with(self, new: Path) -> None:
        """`new` is whole, and takes the place of any model or run. If that is cut short, the next claim ends it."""
        try:
            _settle(new)
            new.rename(self.root / _READY)
            _sync(self.root)
        except OSError as error:
            raise MemfitError(f"{new} cannot be written: {error.strerror}. {self.advice('Make room')}") from error
        self._move_in()

    def _move_in(self) -> None:
        ready, moving = (self.root / name for name in MOVING_IN)
        try:
            if ready.exists():
                (old := self._partial("replaced")).mkdir(exist_ok=True)
                for path in reversed(_in_order(self._files_of_a_run())):
                    path.rename(old / path.name)
                ready.rename(moving)
            if moving.exists():
                self._empty_into(moving, self.root)
        except OSError as error:
            raise MemfitError(
                f"The new model is whole, and cannot be moved to the top of {self.root}: {error}. Put that right, "
                + ("then add --resume." if self._takes_resume else "and run this again with --overwrite.")
            ) from error

    def _empty_into(self, source: Path, target: Path) -> None:
        for path in _in_order(source.iterdir()):
            if (target / path.name).is_dir():
                self._remove(target / path.name)
            path.replace(target / path.name)
        source.rmdir()
        _sync(target)

    def _require_room(self, resume: bool, overwrite: bool) -> None:
        names = {path.name for path in self.root.iterdir()} - _LITTER
        is_resumable = any((path / RECORD_FILE).exists() for path in checkpoints_to_resume(self.root))
        if overwrite:
            self._require_no_namesake()
        if not names or overwrite or (resume and is_resumable):
            return
        if is_resumable and self._takes_resume:
            raise InputError(f"{self.root} holds a run. Add --resume to go on with it, or --overwrite to replace it.")
        if RECORD_FILE in names and self._takes_resume:
            raise InputError(
                f"{self.root} holds a trained model, and no checkpoint to resume from. Give it as the model of a run "
                "with another --output. --overwrite, without --resume, replaces it."
            )
        found = {path.name for path in self._files_of_a_run()}
        saved_nothing = is_own_log(self.root / METRICS_FILE) and found <= _BEFORE_A_CHECKPOINT
        if not (self._takes_resume and saved_nothing and (resume or names == found)):
            raise InputError(
                f"{self.root} is not empty{', and holds no run of memfit' * resume}. Give another --output, or "
                f"--overwrite{' in place of --resume' * resume}, which replaces any model and checkpoints in it."
            )

    def _require_no_namesake(self) -> None:
        """--overwrite goes by names, and these are common ones."""
        config, log = self.root / "config.json", self.root / METRICS_FILE
        has_model = any(path.name not in (config.name, log.name, TENSORBOARD_FOLDER) for path in self._files_of_a_run())
        others = [path for path in _files_in(self.root / TENSORBOARD_FOLDER) if "tfevents" not in path.name]
        others += [config] * (config.is_file() and b'"model_type"' not in config.read_bytes())
        others += [log] * (log.is_file() and not (has_model or is_own_log(log)))
        if others and not (has_model and others == [config]):
            raise InputError(
                f"{others[0]} is no part of a model or its run, and --overwrite would remove it. Move it away."
            )

    def spare(self, file: str | None) -> None:
        """Refuse a file that the run reads, if it is among those that it replaces."""
        if file and any(Path(file).resolve().is_relative_to(path.resolve()) for path in self._files_of_a_run()):
            raise InputError(f"The run would replace {file}, which it reads. Move it away, or give another --output.")

    def _has_own_base(self) -> bool:
        for folder in (self.root, *checkpoints_in(self.root)):
            with suppress(Damaged):
                record = Record.read(folder)
                if record.base_fingerprint or record.model_fingerprint:
                    return bool(record.base_fingerprint)
                # Format 2 has no fingerprints, and its adapters name their base by its whole path.
                with suppress(OSError, ValueError, KeyError, TypeError):
                    named = Path(json.loads((folder / "adapter_config.json").read_bytes())["base_model_name_or_path"])
                    return named.name == BASE_FOLDER and str(named) != record.model_location
        return False

    def _files_of_a_run(self) -> list[Path]:
        """A copy such as `checkpoint-500-keep` is the user's, and so is a `base` that is no run's model."""
        has_base = self._has_own_base()
        fixed = METRICS_FILE, RECORD_FILE, TENSORBOARD_FOLDER, _REPLACEMENT, _DIVERGED, has_base and BASE_FOLDER
        return [
            path
            for path in self.root.iterdir()
            if path.name in fixed
            or _CHECKPOINT.fullmatch(path.name.removesuffix(_DAMAGED))
            or _MODEL_FILE.fullmatch(path.name)
        ]

    def _partial(self, name: str) -> Path:
        return self.root / f"{_PARTIAL}{name}"

    def _remove(self, path: Path) -> None:
        """A folder loses its name first, so that half of one is never taken for a checkpoint."""
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path.rename(self._partial(f"removed-{path.name}")))
        else:
            path.unlink(missing_ok=True)

    def _sweep(self) -> None:
        for path in self.root.glob(f"{_PARTIAL}*"):
            shutil.rmtree(path, ignore_errors=True)
        if not checkpoints_in(self.root / _REPLACEMENT):
            shutil.rmtree(self.root / _REPLACEMENT, ignore_errors=True)


def _in_order(paths: Iterable[Path]) -> list[Path]:
    """The config arrives last and leaves first, so that half a model never loads. `base` leaves before its run."""
    last = RECORD_FILE, BASE_FOLDER, "adapter_config.json", "config.json"
    return sorted(paths, key=lambda path: last.index(path.name) if path.name in last else -1)


def _settle(folder: Path) -> None:
    for path in _files_in(folder):  # safetensors leaves its files readable by their owner alone.
        with suppress(OSError):
            path.chmod(folder.stat().st_mode & 0o666)
    for path in (*folder.rglob("*"), folder):
        _sync(path)


def _files_in(folder: Path) -> list[Path]:
    return sorted(path for path in folder.rglob("*") if path.is_file())


def _sync(path: Path) -> None:
    if os.name == "nt":  # It cannot open a folder, nor flush a file that is open for reading.
        return
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
