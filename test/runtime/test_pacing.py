"""Work in the background leaves the GIL to the job, with no hook that would slow either."""

import hashlib
import sys
import threading
import time
from unittest import mock

import pytest
import torch
from oracle import DEVICE, counting
from torch import nn

import torch_xla_lite as xl
from torch_xla_lite.compiler import executables, jobs
from torch_xla_lite.compiler.remote import StaysHere
from torch_xla_lite.runtime.cost_model import CostModel
from torch_xla_lite.runtime.state import runtime
from torch_xla_lite.support import pacing

pytestmark = pytest.mark.usefixtures("needs_kernels")


@pytest.fixture
def pauses(monkeypatch):
    """Each turn is over at once. Gives the function that the thread is in at each pause."""
    places = []

    def sleep(_):
        frame = sys._getframe(2)
        places.append((frame.f_back if frame.f_globals is vars(pacing) else frame).f_code.co_name)

    monkeypatch.setattr(CostModel, "price", lambda *_: 0)
    monkeypatch.setattr(pacing, "_TURN_SECONDS", 0)
    monkeypatch.setattr(pacing, "time", mock.Mock(wraps=time, sleep=sleep))
    xl.config.verify = False
    return places


def run_until_compiled(function, lengths):
    with counting() as added:
        for length in lengths:
            function(torch.ones(length, 7).to(DEVICE)).sum().item()
            runtime.background.wait()
    assert added.compiles == 1 and added.executions


def test_only_a_paced_thread_pauses(pauses):
    def count():
        pacing.pace_this_thread()
        assert sum(pacing.with_pauses(range(3))) == 3

    jobs.start_thread(count, "paced").join()
    pacing.pause_if_due()
    with pacing.pauses_at_calls():
        assert pacing.with_pauses(pauses) is pauses and sys.getprofile() is None
    assert pauses == ["count"] * 3


def test_work_that_lets_go_of_the_gil_counts_as_one_turn():
    def work():
        start, content = time.thread_time(), bytes(1 << 20)
        while time.thread_time() < start + 0.2:
            hashlib.sha256(content)
        pacing.pause_if_due()
        return pacing.seconds_with_gil()

    runtime.background.start(work, (counted := []).append)
    runtime.background.wait()
    assert counted == [pacing._TURN_SECONDS]


def test_an_import_pauses(pauses, tmp_path, monkeypatch):
    (tmp_path / "imported_in_background.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    runtime.background.start(lambda: __import__("imported_in_background"), lambda _: None)
    runtime.background.wait()
    assert pauses == ["find_spec"]


@pytest.mark.parametrize(
    ("lengths", "loops"),
    [([5] * 4, set()), (range(17, 31), {"outline_of", "resized", "fit"})],
    ids=["exact", "bucket"],
)
def test_each_pass_over_the_graph_pauses_with_no_hook(lengths, loops, pauses, monkeypatch):
    hooks, call = [], runtime.executables.process.call

    def noting(*arguments):
        hooks.append((threading.current_thread().name, sys.gettrace(), sys.getprofile()))
        return call(*arguments)

    monkeypatch.setattr(runtime.executables.process, "call", noting)
    layers = [x for _ in range(10) for x in (nn.Linear(7, 7), nn.Softsign())]
    run_until_compiled(nn.Sequential(*layers).to(DEVICE).requires_grad_(False), lengths)
    usual = {"__init__", "eliminate_dead_code", "graph_key", "reducer_override", "summarize"}
    assert all(pauses.count(name) >= 10 for name in usual | loops)
    assert hooks == [("xla_lite background", None, None)]


def test_a_lowering_in_the_job_pauses_inside_jax(pauses, monkeypatch):
    during, lower = [], executables.lower

    def counted(*arguments):
        before, lowered = len(pauses), lower(*arguments)
        during.append(len(pauses) - before)
        return lowered

    monkeypatch.setattr(executables, "lower", counted)
    monkeypatch.setattr(runtime.executables.process, "call", mock.Mock(side_effect=StaysHere))
    run_until_compiled(torch.erf, [6] * 4)
    assert during[0] > 100
