"""Chooses when tapes whose sizes keep changing get a bucket, while the first tier runs them."""

from dataclasses import dataclass, field, replace

import torch

from ..ir.tape import Tape
from ..support.locations import user_location
from ..support.lru import Lru
from ..support.settings import config
from .background import BackgroundCompiler, compile_politely
from .buckets import SAMPLES_NEEDED, Buckets, Family
from .buffers import BufferTable
from .expected_buckets import Entry, ExpectedBuckets, Template
from .patterns import Sample
from .prices import LAUNCH_SECONDS, LEAST_GAIN, NEVER, Reply, count_ops, price, report_later
from .programs import Program
from .runners import Task
from .runners.xla import target

TRIAL_RUNS = 9  # On each runner.
# Padding spends what fusion saves, so a bucket is trusted to save only this much of an op's time.
_OP_SECONDS = 8e-6
_SAMPLES_WANTED, _MOST_LOOKS = 5, 32
_PRICE_OF_A_LOSS = 4


@dataclass
class _Account:
    """Of the tapes of one structure.

    Attributes:
        paid: the first tier's seconds that earlier compiles have used up; None just after one.
        tries: None for each that has given no bucket.
    """

    paid: float | None = 0
    is_compiling: bool = False
    samples: dict[bytes, Sample] = field(default_factory=dict)
    looks: int = 0
    tries: list[Entry | None] = field(default_factory=list)
    families: dict[object, Family] = field(default_factory=dict)


class BucketPolicy:
    def __init__(
        self,
        buffers: BufferTable,
        background: BackgroundCompiler,
        buckets: Buckets,
        expected: ExpectedBuckets,
    ) -> None:
        self._buffers, self._background = buffers, background
        self._buckets, self._expected = buckets, expected
        self._accounts: Lru[int, _Account] = Lru(64)

    def forget(self) -> None:
        self._accounts.clear()

    def consider(self, name: int, tape: Tape, sightings: int, seconds: float) -> Reply:
        """On the user's thread, for the last of so many runs at sizes that nothing serves."""
        # A bucket rounds otherwise, and whether it runs depends on timing.
        is_fixed = config.compile_after or torch.are_deterministic_algorithms_enabled()
        if is_fixed or not config.buckets or self._buffers.may_be_sharded:
            return Reply(sightings=NEVER)
        account = self._accounts[name] = self._accounts.get(name) or _Account()
        if account.is_compiling:
            return Reply(sightings + _SAMPLES_WANTED)
        if account.paid is None:
            account.paid = seconds
        saved = sightings * (count_ops(tape) * _OP_SECONDS - LAUNCH_SECONDS)
        gain = min(max(saved / max(seconds, 1e-9), LEAST_GAIN), 1)
        losses = sum(entry is None or entry.is_won is False for entry in account.tries)
        spent = self._background.ledger.total(name, seconds - account.paid)
        if (missing := price(tape) / gain * _PRICE_OF_A_LOSS**losses - spent) > 0:
            return report_later(sightings, seconds, missing)
        # The core forgets the plans of old sizes, so samples must not wait in a queue.
        if not self._background.is_idle():
            return Reply(sightings + _SAMPLES_WANTED)
        task = Task(tape, tape.words.tobytes(), user_location())
        account.samples.pop(tape.words.tobytes(), None)
        account.samples[tape.words.tobytes()] = Sample(task)
        account.looks += 1
        if len(account.samples) >= _SAMPLES_WANTED or account.looks >= _MOST_LOOKS:
            samples = list(account.samples.values())
            account.samples, account.looks = {}, 0
            account.paid, account.is_compiling = None, True
            self._background.request(name, task, lambda: self._compile(account, samples))
        return Reply(sightings + 1)

    def _compile(self, account: _Account, samples: list[Sample]) -> None:
        entry = None
        try:
            entry = self._build(account, samples)
            if entry and entry.program:
                made = entry
                self._background.adopt(
                    entry.program, lambda: self._expected.expect(made, TRIAL_RUNS)
                )
        finally:
            account.tries.append(entry)
            account.is_compiling = False

    def _build(self, account: _Account, samples: list[Sample]) -> Entry | None:
        """For the last of the samples."""
        tape = samples[-1].tape
        for sample in samples:
            sample.task.tape = replace(sample.tape, live=tape.live)
            outline = sample.outline()
            family = account.families.setdefault(outline.structure, Family(sample.tape.offsets))
            family.note(outline, sample.tape)
        if len(family.samples) < SAMPLES_NEEDED:
            return None
        bucket = self._buckets.add(family, sample.task, outline, target(), compile_politely)
        if bucket is None:
            return None
        function, executable = bucket
        template = Template(
            sample.encoded(function.relations, bucket.served(), function.static_sites),
            sample.plans[0].structure,
            tape,
            outline.structure,
            function.relations,
            function.ranges,
            frozenset(function.dynamic_sites.tolist()),
            executable.key,
        )
        return Entry(template, Program(function, executable, tape.live, None))
