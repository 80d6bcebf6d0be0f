"""Collects the faults of an option file, so that one message names them all, and each once."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from lmlt_arch.common.errors import UserError

MAX_FAULTS = 50  # that one message lists
_DATA_SET = re.compile(r"datasets\.([^.:\s]+)")


class SeveralFaults(UserError):
    def __init__(self, messages: Iterable[str]) -> None:
        self.messages = list(dict.fromkeys(messages))
        super().__init__("\n".join(_once_for_all_sets(self.messages)[:MAX_FAULTS]))


def _once_for_all_sets(messages: list[str]) -> list[str]:
    """Joins the messages that differ only in the data set that they begin with."""
    groups: dict[str, list[str]] = {}
    for message in messages:
        start = _DATA_SET.match(message)
        groups.setdefault(message[start.end() :] if start else message, []).append(message)
    joined = []
    for first, *others in groups.values():
        sets = ", ".join(_DATA_SET.findall(other)[0] for other in others)
        joined.append(f"{first} The same goes for {sets}." if others else first)
    return joined


class Faults:
    """The faults found so far. `reported_together` makes one."""

    def __init__(self) -> None:
        self.messages: list[str] = []
        self.dropped_keys: set[str] = set()  # which the later checks have to do without

    def add(self, *messages: str) -> None:
        """Leaves out what may only follow from a key that was reported and dropped."""
        for message in messages:
            first_sentence = message.partition(". ")[0]
            if self.dropped_keys.isdisjoint(re.findall(r"\w+", first_sentence)):
                self.messages.append(message)

    @contextmanager
    def noted(self) -> Iterator[None]:
        """Notes a fault inside the block, and goes on after it."""
        try:
            yield
        except SeveralFaults as error:
            self.add(*error.messages)
        except UserError as error:
            self.add(str(error))

    def raise_any(self) -> None:
        if self.messages:
            raise SeveralFaults(self.messages) from None


@contextmanager
def reported_together() -> Iterator[Faults]:
    """Raises the noted faults at the end of the block, with any that has cut it short."""
    faults = Faults()
    with faults.noted():
        yield faults
    faults.raise_any()
