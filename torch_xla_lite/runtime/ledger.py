"""What tapes with no program have cost in earlier processes, so that a short script that is run
again and again earns its compiles too."""

import json

from ..compiler import backend, disk_cache
from ..support.hashing import digest

_KIND, _MOST_ENTRIES, _LEAST_SECONDS = "tables", 4096, 0.01
# A compile that starts this early, and is still under way at the exit, is too long for the script.
# It slows the run for nothing, so it has to be earned several times over before the next try.
_AT_ONCE, _TIMES_OVER = 0.05, 8


def _key() -> str:
    return digest(ledger=1, platform=backend.platform())


def _load() -> dict[int, float]:
    return dict(json.loads(disk_cache.load(_key(), _KIND) or "[]"))


class Ledger:
    """Seconds on the first tier, by the core's name for a tape or for a structure."""

    def __init__(self) -> None:
        self._earlier: dict[int, float] | None = None
        self._changed: dict[int, float] = {}

    def total(self, name: int, seconds: float) -> float:
        """Notes this process's seconds since the last compile, and adds those of earlier ones."""
        if self._earlier is None:
            self._earlier = _load()
        total = seconds + self._earlier.get(name, 0)
        if seconds >= _LEAST_SECONDS:
            self._changed[name] = total
        return max(total, seconds)

    def begin(self, name: int) -> None:
        """For a compile that is requested. If the exit leaves it behind, it is still owed."""
        earlier = (self._earlier or {}).get(name, 0)
        own = self._changed.get(name, earlier) - earlier
        if own < _AT_ONCE * earlier:
            self._changed[name] = -_TIMES_OVER * earlier

    def settle(self, name: int) -> None:
        """For a compile that has ended."""
        (self._earlier or {}).pop(name, None)
        self._changed[name] = 0

    def save(self) -> None:
        if changed := dict(self._changed):
            others = [entry for entry in _load().items() if entry[0] not in changed]
            entries = [entry for entry in (*others, *changed.items()) if entry[1]]
            disk_cache.store(_key(), json.dumps(entries[-_MOST_ENTRIES:]).encode(), _KIND)
