"""Runs each model, task and mode in its own process.

Processes go in waves. Those of a wave import, build and compile side by side, and park. When all
have parked they are timed one at a time, so nothing is timed while anything else runs.
"""

import functools
import multiprocessing.connection
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from reporting.results import ModelResult, UsageError

from .check import check
from .measure import Warm, measure
from .models import MODELS
from .modes import MODES
from .worker import Worker, WorkerError

_CPU_PROCESS_GB = 1.5
_CUDA_CONTEXT_GB = 0.8
_OUT_OF_MEMORY = re.compile("out of memory|OutOfMemory|RESOURCE_EXHAUSTED|ALLOC_FAILED", re.I)


@dataclass(frozen=True)
class Case:
    model: str
    task: str
    mode: str
    memory_gb: float
    variant: str = ""
    env: dict[str, str] = field(default_factory=dict)
    is_retry: bool = False


def parse_variants(texts: Sequence[str]) -> dict[str, dict[str, str]]:
    """Environment variables by label. A label that is repeated gathers its variables."""
    variants: dict[str, dict[str, str]] = {}
    for text in texts:
        match = re.fullmatch(r"([^:=]+):([A-Za-z_]\w*)=(.*)", text, re.DOTALL)
        if not match:
            raise UsageError(f"expected --variant=LABEL:VARIABLE=VALUE, got {text!r}")
        variants.setdefault(match[1], {})[match[2]] = match[3]
    return variants


def list_cases(
    models: Sequence[str],
    tasks: Sequence[str],
    modes: Sequence[str],
    variants: Mapping[str, dict[str, str]],
    hardware: str,
) -> list[Case]:
    cases = []
    for model in models:
        for task in (task for task in tasks if task in MODELS[model].gpu_gb):
            memory_gb = MODELS[model].gpu_gb[task] if hardware == "cuda" else _CPU_PROCESS_GB
            for mode in (mode for mode in MODES if mode in modes):
                cases.append(plain := Case(model, task, mode, memory_gb))
                if MODES[mode].is_ours:
                    cases += [replace(plain, variant=v, env=env) for v, env in variants.items()]
    return cases


@dataclass
class _Member:
    case: Case
    worker: Worker
    memory_gb: float
    warm: Warm | None = None


@dataclass
class Runner:
    context: dict[str, Any]
    memory_gb: float
    jobs: int
    seconds: float
    timeout_s: float
    _eager_values: dict[tuple[str, str], list[float]] = field(default_factory=dict)

    def run(self, cases: Sequence[Case]) -> Iterator[ModelResult]:
        waiting = list(cases)
        while waiting:
            wave: list[_Member] = []
            try:
                yield from self._warm_up(wave, waiting)
                # Last in, first out: each then finds the room that it was admitted with.
                while wave:
                    yield from self._time(wave, waiting)
            finally:
                for member in wave:
                    member.worker.close()

    def start(self, case: Case) -> Worker:
        hardware = self.context["device"]
        call = functools.partial(measure, case.model, case.task, case.mode, hardware, self.seconds)
        # With 2, these are the default's warm steps, with no wait for a compile in the background.
        is_default = case.task in MODELS[case.model].policy_seconds
        policy = {"XLA_LITE_COMPILE_AFTER": "" if is_default else "2"}
        return Worker(call, hardware, policy | case.env, self.timeout_s)

    def _admit(self, wave: list[_Member], waiting: list[Case]) -> None:
        """A parked process frees its core and some memory, so others may join while it waits."""
        passed_over = set()
        for case in list(waiting):
            warming = sum(member.warm is None for member in wave)
            if warming >= self.jobs or len(wave) >= 2 * self.jobs - 1:
                return
            if wave and (
                (case.model, case.task) in passed_over  # No mode overtakes its eager reference.
                or sum(member.memory_gb for member in wave) + case.memory_gb > self.memory_gb
            ):
                passed_over.add((case.model, case.task))
                continue
            waiting.remove(case)
            wave.append(_Member(case, self.start(case), case.memory_gb))

    def _warm_up(self, wave: list[_Member], waiting: list[Case]) -> Iterator[ModelResult]:
        self._admit(wave, waiting)
        while warming := [member for member in wave if member.warm is None]:
            ready = multiprocessing.connection.wait(
                [member.worker.connection for member in warming],
                min(member.worker.seconds_left() for member in warming),
            )
            for member in warming:
                if member.worker.connection in ready or not member.worker.seconds_left():
                    try:
                        self._park(member)
                    except WorkerError as error:
                        member.worker.close()
                        wave.remove(member)
                        yield from self._fail(member.case, str(error), waiting)
            self._admit(wave, waiting)

    def _park(self, member: _Member) -> None:
        member.warm = warm = member.worker.receive()
        if warm.held_bytes is not None:
            member.memory_gb = warm.held_bytes / 2**30 + _CUDA_CONTEXT_GB
        if member.case.mode == "eager":
            self._eager_values[member.case.model, member.case.task] = warm.values

    def _time(self, wave: list[_Member], waiting: list[Case]) -> Iterator[ModelResult]:
        member = wave.pop()
        assert member.warm is not None
        try:
            member.worker.resume()
            figures = member.worker.receive()
        except WorkerError as error:
            yield from self._fail(member.case, str(error), waiting)
        else:
            yield self._result(member.case, **figures, **self._check(member.case, member.warm))
        finally:
            member.worker.close()

    def _check(self, case: Case, warm: Warm) -> dict[str, Any]:
        expected = self._eager_values.get((case.model, case.task))
        if expected is None:
            return {"status": "unchecked"}
        model = MODELS[case.model]
        precision = model.gpu_precision if self.context["device"] == "cuda" else model.cpu_precision
        error, complaint = check(warm.values, expected, case.task, precision, model.has_dropout)
        return {"status": "wrong" if complaint else "ok", "check_error": error, "error": complaint}

    def _fail(self, case: Case, error: str, waiting: list[Case]) -> Iterator[ModelResult]:
        if self.jobs > 1 and not case.is_retry and _OUT_OF_MEMORY.search(error):
            # Its neighbours may be to blame: try once more, with half the memory set aside.
            memory_gb = max(case.memory_gb, self.memory_gb / 2)
            waiting.insert(0, replace(case, memory_gb=memory_gb, is_retry=True))
        else:
            yield self._result(case, status="failed", error=error)

    def _result(self, case: Case, **fields: Any) -> ModelResult:
        return ModelResult(
            **self.context,
            model=case.model,
            task=case.task,
            mode=case.mode,
            family=MODELS[case.model].family,
            variant=case.variant,
            env=case.env,
            jobs=self.jobs,
            **fields,
        )
