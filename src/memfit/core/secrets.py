"""Keep tokens, keys and passwords out of reports and errors, which people share."""

import copy
import dataclasses
import os
import re
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

HIDDEN = "***"

_Value = TypeVar("_Value")
_SECRET_NAME = re.compile(
    r"(.*_)?(\w*(secret|password|passwd|passphrase)s?(_.*)?|(api|access|private|auth|license|account)_?key(_.*)?"
    r"|[a-z]*token(_\d+)?|pass|pwd|pw|pat|auth|authorization|bearer|credentials?|cookies?|sig|signature|dsn"
    r"|webhook(_url)?|connection_string)"
)
_VOCABULARY = "pad|eos|bos|eot|unk|sep|cls|mask|special|start|end|stop|image|placeholder|initializer|next|per|max|num"
_PLAIN_NAME = re.compile(rf"pwd|(.*_)?(({_VOCABULARY})_token|(forward|backward|single|first|second|two)_pass)")
_KEY_NAME = re.compile(r"(.*_)?([a-z]*key|tokens?)(_.*)?")  # Often a column or a count, so the value decides.
_LAST_WORD_KEY = re.compile(r"(.*_)?key")
_SERVICE = re.compile(r"wandb|openai|anthropic|hf|hub|comet|neptune|mlflow|clearml|kaggle|aws|azure|gcp|s3")
_COLUMN = re.compile(r"[a-z_./-]+\d?")
_RANDOM = re.compile(r"(?=.*\d)(?=.*[A-Za-z])[A-Za-z0-9][\w+/=-]{15,}")
_PLAIN_VALUE = re.compile(r"true|false|none|null|yes|no|bearer|basic|token|[01]?|\*+", re.IGNORECASE)
_RECOGNISABLE = re.compile(
    r"(?<![A-Za-z0-9])(?P<token>hf_(?:oauth_|jwt_)?[A-Za-z0-9]{20,}|api_org_\w{20,}|sk-[\w-]{20,}|gh[opsur]_\w{20,}"
    r"|github_pat_\w{20,}|glpat-[\w-]{20,}|xox[a-z]-[\w-]{10,}|A[KS]IA[A-Z0-9]{16}|AIza[\w-]{30,}|wandb_v1_\w{20,}"
    r"|dapi[0-9a-f]{32}|eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]*)"
    r"|://(?P<login>[^\s/'\"]+|[^\s/:'\"]+:(?!\d+/)[^\s@'\"]+)@"
    r"|\b(?:[Bb]earer|Authorization: \w+) (?P<header>[\w.~+/=-]{8,})"
    r"|(?:hooks\.slack\.com/services|/api/webhooks)/(?P<hook>[\w/-]+)"
)
_QUOTED = r"""(?P<quote>["'])(?P<quoted>.*?)(?P=quote)"""
_NAMED_IN_COMMAND = re.compile(
    rf"""(?<![\w.-])(?=(?P<name>[\w.-]+)["']?\s*[=:]\s*(?:{_QUOTED}|(?P<bare>[^\s,;&"'{{}}\]]+)))"""
)
# In prose and in code, `token = sample(logits)` holds no secret.
_NAMED_IN_TEXT = (
    re.compile(rf"""(?<![\w.-])(?=(?P<name>[\w.-]+)["']?\]?\s*[=:]\s*{_QUOTED})"""),
    re.compile(r"""(?<![\w-])(?P<name>--[\w.-]+)(?:=|["'], ["'])(?P<bare>[^\s"']+)"""),
    re.compile(r"""(?P<name>(?<=[?&])[\w.-]+|\b[A-Z][A-Z0-9_]+)=(?P<bare>[^\s&"']+)"""),
)
_OURS = re.compile(r"[a-z_-]*")  # Such as a verdict or a phase, which a weak password may equal.


class Secrets:
    """Those of a command and of the environment, and any that can be told by its form."""

    def __init__(self, words: Sequence[str] = ()) -> None:
        self._in_words = [set(_in_word(before, word)) for before, word in zip(["", *words], words, strict=False)]
        self._words = words
        inherited = {value for name, value in os.environ.items() if len(value) >= 8 and _is_secret(name, value)}
        self._known = inherited | {value for values in self._in_words for value in values if len(value) >= 4}

    @property
    def words(self) -> list[str]:
        """The command, to be shown."""
        return [self.hide(_without(word, found)) for word, found in zip(self._words, self._in_words, strict=True)]

    def hide(self, text: str) -> str:
        named = (value for pattern in _NAMED_IN_TEXT for value in _named(pattern, text))
        return _without(text, {*self._known, *_recognised(text), *named})

    def hide_in(self, value: _Value) -> _Value:
        """In every text of a result or an error."""
        found: Any = value
        if isinstance(found, str):
            return value if _OURS.fullmatch(found) else self.hide(found)  # type: ignore[return-value]
        if isinstance(found, BaseException):
            found.args = self.hide_in(found.args)
            vars(found).update(self.hide_in(vars(found)))
        elif isinstance(found, dict):
            found = {self.hide_in(key): self.hide_in(item) for key, item in found.items()}
        elif isinstance(found, (list, tuple)):
            found = getattr(found, "_make", type(found))([self.hide_in(item) for item in found])
        elif dataclasses.is_dataclass(found) and not isinstance(found, type):
            found = copy.copy(found)
            for field in dataclasses.fields(found):
                object.__setattr__(found, field.name, self.hide_in(getattr(found, field.name)))
        return found


def _in_word(before: str, word: str) -> Iterator[str]:
    name, equals, value = word.partition("=")
    if before.startswith("-") and "=" not in before and not word.startswith("--") and _is_secret(before, word):
        yield word
    elif equals and re.fullmatch(r"[\w.+~/@-]+", name) and _is_secret(name, value):
        yield value
    yield from _recognised(word)
    yield from _named(_NAMED_IN_COMMAND, word)


def _recognised(text: str) -> Iterator[str]:
    for match in _RECOGNISABLE.finditer(text):
        yield match[match.lastgroup or 0]
        if password := (match["login"] or "").partition(":")[2]:
            yield password


def _named(pattern: re.Pattern[str], text: str) -> Iterator[str]:
    for match in pattern.finditer(text):
        value = match.groupdict().get("quoted") or match.groupdict().get("bare") or ""
        if _is_secret(match["name"], value):
            yield value


def _is_secret(name: str, value: str) -> bool:
    words = "_".join(re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+", name)).lower()
    if _PLAIN_VALUE.fullmatch(value) or (_PLAIN_NAME.fullmatch(words) and name.lstrip("-") != "pwd"):
        return False
    if _LAST_WORD_KEY.fullmatch(words) and (
        any(map(_SERVICE.fullmatch, words.split("_"))) or (len(value) >= 8 and not _COLUMN.fullmatch(value))
    ):
        return True
    return bool(_SECRET_NAME.fullmatch(words) or (_KEY_NAME.fullmatch(words) and _RANDOM.fullmatch(value)))


def _without(text: str, values: set[str]) -> str:
    for value in sorted((each for each in values if each in text), key=len, reverse=True):
        is_distinct = len(value) >= 12  # A short one may also be part of a word.
        text = re.sub(re.escape(value) if is_distinct else rf"(?<![^\W_]){re.escape(value)}(?![^\W_])", HIDDEN, text)
    return text
