"""What a pass over the data inferred or left out, to be said aloud."""

from collections import Counter

from memfit.core.errors import InputError


def unusable(where: str, problem: str) -> InputError:
    return InputError(f"{where}: {problem}. Or give --skip-unusable, which leaves out all that cannot be used.")


class Notes:
    def __init__(self, refuses_unusable: bool = False) -> None:
        self._refuses_unusable = refuses_unusable
        self._first_places: dict[str, str] = {}
        self._counts: Counter[str] = Counter()
        self._choices: dict[str, tuple[str, int]] = {}

    def say(self, file: str, choice: str) -> None:
        """A choice made for a whole file. The same choice for many files is said once."""
        first, files = self._choices.get(choice, (file, 0))
        self._choices[choice] = (first, files + 1)

    def count(self, what: str, where: str) -> None:
        """`what` is a sentence with `{}` for the number, and `(s)` after the noun that it counts."""
        self._first_places.setdefault(what, where)
        self._counts[what] += 1

    def lose(self, what: str, where: str, problem: str) -> None:
        """As `count`, for something that the user may have meant to train on. `problem` ends with what to do."""
        if self._refuses_unusable:
            raise unusable(where, problem)
        self.count(what, where)

    def skip(self, reason: str, where: str) -> None:
        self.count(f"Skipped {{}} row(s) {reason}", where)

    def sentences(self) -> list[str]:
        said = [
            f"{first}{f' and {files - 1:,} more' if files > 1 else ''}: {choice}"
            for choice, (first, files) in self._choices.items()
        ]
        return said + self.counted()

    def counted(self) -> list[str]:
        return [
            what.replace("{}", f"{count:,}", 1).replace("(s)", "s" if count > 1 else "", 1)
            + f" ({'first: ' if count > 1 else ''}{self._first_places[what]})."
            for what, count in self._counts.items()
        ]


def excerpt(value: object, length: int = 60) -> str:
    text = repr(value)
    return text if len(text) <= length else f"{text[:length]}..."
