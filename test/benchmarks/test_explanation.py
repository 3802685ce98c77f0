"""What `measure` concludes, from made-up measurements that the real cost model has heard of."""

import itertools
import json
import math

import pytest

from torch_xla_lite.cli.measure import losses
from torch_xla_lite.cli.measure.explanation import explain
from torch_xla_lite.cli.measure.timing import Timing
from torch_xla_lite.runtime.cost_model import CostModel, Machine, Report
from torch_xla_lite.support.locations import Location

STEP, EAGER_START, OUR_START, EXIT = 0.01, 2.0, 2.3, 0.2
COMPILE_STEPS, TRIAL_STEPS = 300, 11
LINE = Location("train.py", 7)


def measured(steps, first_tier=1.01, program=None, ops=300, runs=1, wait=None, is_family=False):
    """Times are eager's steps. Each step has `runs` runs, and each of those may end in a `wait`."""
    model = CostModel(Machine(is_cpu=True, has_spare_cores=False, replays=False))
    ends, waits, due, bet, began = [OUR_START], [], 2, None, math.inf
    for step in range(1, steps):
        age, pace = step - began, first_tier
        if 0 < age <= COMPILE_STEPS:
            pace *= 2
        elif age > COMPILE_STEPS and (bet.is_won or age <= COMPILE_STEPS + TRIAL_STEPS):
            pace = program
        ends.append(now := ends[-1] + STEP * pace)
        if wait:
            waits.append([wait[0], wait[1], *LINE, now, runs, STEP * wait[2]])
        if age == COMPILE_STEPS:
            model.end(bet, now - bet.began)
        elif age == COMPILE_STEPS + 2 * TRIAL_STEPS:
            model.judge(bet, *([STEP * x] * TRIAL_STEPS for x in (program, first_tier)))
        elif not bet and step * runs >= due:
            report = Report(1, is_family, 0, ops, 4 * ops, step * runs, step * STEP, now, LINE)
            compiles, due, _ = model.consider(report, is_compiler_free=True)
            if compiles:
                bet, began = model.begin(report), step
    findings = json.loads(json.dumps({"born": 0, "loops": list(model.loops()), "waits": waits}))
    eager_ends = [EAGER_START + STEP * step for step in range(steps)]
    ours = Timing(ends[-1] + EXIT, 0, ends, findings)
    eager = Timing(eager_ends[-1] + EXIT, 0, eager_ends, {})
    found = explain(ours, eager)
    difference = ours.seconds - eager.seconds
    assert sum(cost.seconds for cost in found.costs) == pytest.approx(difference, rel=0.2)
    causes = [cost for cost in found.costs if cost.kind != "rest"]
    assert all(abs(cost.seconds) >= 0.02 * eager.seconds for cost in causes)
    assert all(abs(a.seconds) >= abs(b.seconds) for a, b in itertools.pairwise(causes))
    return found


def advice(found):
    return [(x.location, x.advice.split()[0]) for x in (*found.costs, *found.loops) if x.advice]


def test_a_script_that_is_too_short_is_told_its_length_and_nothing_else():
    found = measured(200, wait=("read", "", 0.5))
    assert [(cost.kind, round(cost.seconds, 2)) for cost in found.costs] == [("starting", 0.3)]
    (loop,) = found.loops
    assert loop.location == "train.py:7" and "would save about 2.3 ms a run" in loop.summary
    assert not advice(found) and found.conclusion.endswith("it pays from about 5,600 steps.")


def test_a_read_in_a_hot_loop():
    found = measured(500, first_tier=1.5, ops=3, runs=50, wait=("read", "", 0.001))
    assert found.costs[0].summary.startswith("+2.49 s: 24,950 reads")
    assert advice(found) == [("train.py:7", "Keep")]
    assert found.conclusion == "Begin with the advice for train.py:7."


def test_changing_shapes():
    found = measured(500, first_tier=1.3, is_family=True)
    assert (found.costs[0].kind, advice(found)) == ("shapes", [("train.py:7", "Pad")])


def test_a_fallback_costs_no_more_than_was_lost():
    found = measured(500, first_tier=1.4, wait=("fallback", "mine::op", 0.9))
    assert found.costs[0].summary == "+2.00 s: 499 fallbacks of mine::op"
    assert advice(found) == [("train.py:7", "XLA")]


def test_a_program_that_loses_its_trial():
    found = measured(5000, program=3)
    dropped = found.costs[0]
    assert dropped.kind == "dropped" and "30.00 ms with it, and 10.10 without" in dropped.summary
    assert dropped.seconds == pytest.approx(STEP * (COMPILE_STEPS + 2 * TRIAL_STEPS), rel=0.05)
    assert not advice(found) and "XLA does not make these steps faster" in found.conclusion


def test_a_gain_is_set_against_its_compile():
    found = measured(8000, program=0.5)
    assert [(x.kind, x.seconds > 0) for x in found.costs] == [("xla", False), ("compiling", True)]
    assert found.loops[0].summary.startswith("XLA ran 300 ops from")
    assert found.conclusion == "Nothing to change."


def test_a_compile_that_the_script_did_not_outlast():
    found = measured(2750, program=0.5)
    assert found.costs[0].kind == "compiling" and "ended before its program" in found.conclusion


def test_a_script_with_no_steps_still_adds_up():
    found = explain(Timing(5, 0, [], {"ops": {"pytorch": 9}}), Timing(4, 0, [], {}))
    assert [cost.seconds for cost in found.costs] == [1] and "no ops repeated" in found.conclusion


FALLING = {step: 1 + 100 / (step + 50) for step in range(1, 600)}


@pytest.mark.parametrize(
    ("change", "is_random", "status", "words"),
    [
        (lambda step, x: 1.001 * x, False, "ok", "599 were compared, and differ by 0.001"),
        (lambda step, x: FALLING[1], False, "wrong", "differs from eager"),
        (lambda step, x: x + (step > 400), False, "wrong", "the later losses"),
        (lambda step, x: math.nan if step > 9 else x, True, "wrong", "loss 10 is nan"),
        (lambda step, x: x, True, "unchecked", "not compared: the script draws random numbers"),
        (lambda step, x: 2 * x, False, "unchecked", "not compared: the first losses already"),
    ],
)
def test_losses_are_compared_where_they_can_be(change, is_random, status, words):
    ours = {"losses": [(k, change(k, x)) for k, x in FALLING.items()], "is_random": is_random}
    verdict, note = losses.check(ours, {"losses": FALLING.items()})
    assert verdict.status == status and words in (verdict.error or note)
