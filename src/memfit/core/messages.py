"""What simulated ranks send each other. They run one after another, so each hears only those that ran before it."""

from collections import Counter
from dataclasses import dataclass, field

Topic = tuple[str | int, ...]
"""What a sender and its receivers agree on: the operation, the group's form, and the tensor's dtype and shape."""
Sent = dict[Topic, list[bytes | None]]
"""In order. None stands for values that were unknown."""


@dataclass
class Messages:
    earlier: Sent = field(default_factory=dict)
    own: Sent = field(default_factory=dict)
    _heard: Counter[Topic] = field(default_factory=Counter)

    def send(self, topic: Topic, content: bytes | None) -> None:
        self.own.setdefault(topic, []).append(content)

    def receive(self, topic: Topic) -> bytes | None:
        """The next from an earlier rank, whose loops may have been cut sooner. Failing that, this rank's own last."""
        if sent := self.earlier.get(topic):
            self._heard[topic] += 1
            return sent[min(self._heard[topic], len(sent)) - 1]
        return self.own.get(topic, [None])[-1]
