"""A data set on the hub, as `NAME`, `NAME:CONFIG` or `NAME:CONFIG:SPLIT`. `datasets` fetches and caches it."""

import hashlib
import pkgutil
from collections.abc import Iterator
from typing import Any

from memfit.core.errors import InputError, suggest, summarise
from memfit.data.reading.arrow_tables import BATCH_ROWS, batch_rows
from memfit.data.reading.notes import Notes
from memfit.data.reading.parts import Row
from memfit.data.reading.splits import Role, Split, choose_role, role_in


class HubTable:
    def __init__(self, name: str, split: Split, is_legacy: bool) -> None:
        repository, config, given = [*name.split(":", 2), "", ""][:3]
        splits = _load(repository, config or None)
        roles = {one: role for one in splits if (role := role_in(one))}
        self.held_out: Role | None = None if given else choose_role(roles.values(), "evaluation")
        role = choose_role(roles.values(), split)
        fitting = [one for one in roles if roles[one] == role]
        chosen = given or (role if role in splits else fitting[0] if fitting else None)
        if split == "train" and not (given or is_legacy) and role not in splits and len(fitting) > 1:
            raise InputError(
                f"{repository} has the training splits {', '.join(fitting)}. "
                f"Name one, as in {repository}:{config}:{chosen}."
            )
        if chosen is None and len(splits) == 1:
            chosen, self.held_out = next(iter(splits)), None
        if chosen not in splits:
            raise InputError(
                f"{repository} has no {given or split} split. Name one, as in {repository}:{config}:SPLIT. "
                f"{suggest(given, splits)}"
            )
        self.name = f"{repository}:{config}:{chosen}"
        self._others = [one for one in fitting if one != chosen and not given]
        self._dataset = splits[chosen]
        self._rows_read = 0

    def __len__(self) -> int:
        return len(self._dataset)

    def share_read(self) -> float:
        return self._rows_read / max(1, len(self))

    def class_names(self) -> dict[str, tuple[str, ...]]:
        features = self._dataset.features.items()
        return {column: tuple(feature.names) for column, feature in features if type(feature).__name__ == "ClassLabel"}

    def rows(self, notes: Notes) -> Iterator[Row]:
        if self._others:
            notes.say(self.name, f"chosen over {', '.join(self._others)}. To use another, put it in the name.")
        for self._rows_read, row in enumerate(batch_rows(self.name, self._batches()), 1):  # noqa: B020
            yield row

    def digest(self) -> bytes:
        digest = hashlib.sha256(repr((self._dataset.column_names, self.class_names())).encode())
        for table in self._batches():
            for batch in table.combine_chunks().to_batches():
                digest.update(batch.serialize())
        return digest.digest()

    def _batches(self) -> Iterator[Any]:
        """As Arrow, in which images stay bytes."""
        return self._dataset.with_format("arrow").iter(BATCH_ROWS)


def _load(repository: str, config: str | None) -> Any:
    try:
        import datasets.packaged_modules
    except ImportError:
        raise InputError(
            f"There is no file or folder {repository}. If it is a data set on the hub, run: pip install 'memfit[hub]'"
        ) from None
    # Given the name of one of its own builders, such as `text`, it would read all of the working directory.
    if repository in {module.name for module in pkgutil.iter_modules(datasets.packaged_modules.__path__)}:
        raise InputError(
            f"There is no file or folder {repository!r}. Give --data the path of the data, not its format."
        )
    try:
        return datasets.load_dataset(repository, config)
    except Exception as error:  # It raises its own errors, the hub's, the network's and plain ValueErrors.
        about_config = "config" in str(error).lower()
        advice = (
            f"Name a configuration, as in {repository}:NAME." if about_config else "Check the name and the network."
        )
        raise InputError(
            f"There is no file or folder {repository}, and the hub did not serve it ({summarise(error)}). {advice}"
        ) from error
