"""A job with many sizes makes more plans than the core keeps. What named the old ones goes on."""

import contextlib
import functools
import itertools
import shutil
import threading

import pytest
import torch
from oracle import DEVICE, assert_close, counting
from torch import nn

import torch_xla_lite as xl
from torch_xla_lite.ir.plan import plans
from torch_xla_lite.runtime.background import Background
from torch_xla_lite.runtime.cost_model import CostModel
from torch_xla_lite.runtime.program_table import ProgramTable
from torch_xla_lite.runtime.state import runtime

pytestmark = pytest.mark.usefixtures("needs_kernels")

MORE_THAN_ARE_KEPT = 38_000  # Also more than Python may lag behind the core.
strides, widths = itertools.count(1), itertools.count(7)


def crowd_out_plans():
    """Each call has a stride of its own, and so a plan."""
    x = torch.ones(1).to(DEVICE)
    for stride in itertools.islice(strides, MORE_THAN_ARE_KEPT):
        result = x.as_strided([1, 1], [stride, 1]).neg()
    assert result.item() == -1


@contextlib.contextmanager
def plans_gone_before_its_background_work(monkeypatch):
    may_work, start = threading.Event(), Background.start

    def start_late(background, work, finish):
        start(background, lambda: may_work.wait() and work(), finish)

    monkeypatch.setattr(Background, "start", start_late)
    try:
        yield
        assert not runtime.background.is_idle()
        crowd_out_plans()
    finally:
        may_work.set()
    runtime.background.wait()


@pytest.fixture
def trainer():
    """Each test has a model of its own, or it would find another's program and not compile."""
    return functools.partial(make_trainer, next(widths))


def make_trainer(width, device, is_compiled=False):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(5, width), nn.Tanh(), nn.Linear(width, 1)).to(device)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    forward = torch.compile(model, backend="xla_lite") if is_compiled else model

    def step(rows=3):
        loss = forward(torch.randn(rows, 5).to(device)).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return step


@pytest.fixture
def eager_to_compile(monkeypatch):
    """The crowd's tapes never repeat, so they get no program."""
    monkeypatch.setattr(CostModel, "price", lambda *_: 0)
    monkeypatch.setattr(CostModel, "trial_runs", 0)


@pytest.mark.parametrize("is_compiled", [False, True])
def test_program_still_serves_a_tape_whose_plans_are_made_again(trainer, is_compiled):
    expected = list(map(trainer("cpu"), [3] * 8))
    xl.config.compile_after = 3
    step = trainer(DEVICE, is_compiled)
    losses = [step() for _ in range(5)]
    xl.sync()
    before = set(plans._plans)
    crowd_out_plans()
    assert before - set(plans._plans)
    with counting() as added:
        losses += [step() for _ in range(3)]
    assert_close(losses, expected)
    assert (added.compiles, added.executions) == (0, 3)


def test_captured_graph_runs_on_the_first_tier_after_its_plans_have_gone(trainer):
    expected = list(map(trainer("cpu"), [3] * 3))
    xl.config.compile_after = 1000
    step = trainer(DEVICE, is_compiled=True)
    losses = [step()]
    crowd_out_plans()
    with counting() as added:
        losses += [step(), step()]
    assert_close(losses, expected)
    assert added.compiles == 0


@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize("sizes", [[3] * 6, range(33, 58)], ids=["exact", "bucket"])
def test_compile_outlasts_the_plans_of_its_tapes(
    trainer, sizes, is_compiled, eager_to_compile, monkeypatch
):
    later = list(sizes)[-3:]
    expected = list(map(trainer("cpu"), [*sizes, *later]))
    step = trainer(DEVICE, is_compiled)
    with plans_gone_before_its_background_work(monkeypatch):
        losses = list(map(step, sizes))
    with counting() as added:
        losses += map(step, later)
    assert_close(losses, expected)
    assert added.executions == len(later)


def test_load_outlasts_the_plans_of_its_tape(trainer, eager_to_compile, monkeypatch, tmp_path):
    step = trainer(DEVICE)
    for _ in range(6):
        step()
        runtime.background.wait()
    xl.config.cache_dir = shutil.copytree(xl.config.cache_dir, tmp_path / "for a new start")
    monkeypatch.setattr(ProgramTable, "_may_wait_for_a_load", lambda *_: False)
    monkeypatch.setattr(CostModel, "price", lambda *_: 1e9)
    with plans_gone_before_its_background_work(monkeypatch):
        step(), step()
    with counting() as added:
        step(), step(), step()
    assert added.executions and not added.compiles


@pytest.mark.slow
def test_bucket_is_made_with_xla_alone_after_the_plans_of_its_first_size_have_gone(trainer):
    sizes = [9, 10, 11, 12, 13, 14]
    expected = list(map(trainer("cpu"), sizes))
    step = trainer(DEVICE)
    xl.config.compile_after = 1
    losses = [step(sizes[0])]
    crowd_out_plans()
    with counting() as added:
        losses += map(step, sizes[1:])
    assert_close(losses, expected)
    assert added.padded_runs


def test_tape_with_more_plans_than_are_kept_stays_on_the_first_tier(eager_to_compile):
    xl.config.max_pending_ops = 16 * MORE_THAN_ARE_KEPT
    with counting() as added:
        for _ in range(4):
            total = torch.zeros(1, 1).to(DEVICE)
            for stride in range(MORE_THAN_ARE_KEPT):  # With a new input each, it is no loop to cut.
                total = total + torch.ones(1).to(DEVICE).as_strided([1, 1], [stride, 1])
            assert total.item() == MORE_THAN_ARE_KEPT
    assert runtime.background.is_idle()
    assert (added.compiles, added.eager_runs) == (0, 4)


def test_bucket_serves_old_and_new_sizes_after_its_plans_have_gone(trainer, eager_to_compile):
    sizes = [*range(33, 58)]
    later = [40, 59, 41, 60]
    expected = list(map(trainer("cpu"), sizes + later))
    step, losses = trainer(DEVICE), []
    for rows in sizes:
        with counting() as added:
            losses.append(step(rows))
        runtime.background.wait()
    assert added.executions == 1
    crowd_out_plans()
    with counting() as added:
        losses += map(step, later)
    assert_close(losses, expected)
    assert (added.compiles, added.executions) == (0, len(later))
