"""The tapes whose executables are on disk, so that a new process uses those from its first step."""

import contextlib
import os
import pickle
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..compiler import disk_cache, keys
from ..ir.tape import Tape
from ..recorder import bindings
from ..support.hashing import digest
from ..support.locations import Location
from ..support.settings import config

# An entry's name is this, its start, and a hash, all in hexadecimal. A tape's start is the id of
# its first call, and a bucket's is that call's structure.
_MARK = "7a9e7a9e"


@dataclass(frozen=True)
class StoredTape:
    """What makes its executable's key again.

    Attributes:
        plans: for each plan's id, its results as the core encodes them, and its location.
    """

    tape: Tape
    static_sites: np.ndarray
    moving_sites: frozenset[int]
    plans: dict[int, tuple[list[int], Location]]
    executable: str


def _environment() -> str:
    return digest(
        executable=keys.executable_key("", ""),
        encoding=[keys.sources_key("runtime"), bindings.path.name],
        donate=config.donate,
        checks=config.checks,
        exact=config.exact,
    )


def store(stored: object, start: int, words: np.ndarray, executable: str) -> None:
    environment = _environment()
    content = digest(words=words, executable=executable, environment=environment)
    name = f"{_MARK}{start:016x}{content[:40]}"
    disk_cache.store(name, pickle.dumps((environment, pickle.dumps(stored))))


def _names(prefix: str) -> list[str]:
    folder = disk_cache.folder()
    return [name for name in os.listdir(folder) if name.startswith(prefix)] if folder else []


def announce() -> None:
    """Tells the core at which calls to ask."""
    for name in _names(_MARK):
        with contextlib.suppress(ValueError):
            bindings.note_stored(int(name[len(_MARK) :][:16], 16))


def starting_with(start: int) -> Iterator[Any]:
    for name in _names(f"{_MARK}{start:016x}"):
        environment, content = pickle.loads(disk_cache.load(name) or pickle.dumps((None, None)))
        if environment == _environment():  # Another version's classes may differ.
            stored = pickle.loads(content)
            if disk_cache.load(stored.executable) is not None:
                yield stored
