"""Time a model's lanes: short turns in shuffled rounds, over successive generations of workers."""

import random
from collections.abc import Callable, Sequence
from dataclasses import asdict
from typing import Any

from harness.core.errors import Failure
from harness.core.rows import Sample
from harness.runner.heat import Heat
from harness.runner.lane import Lane
from harness.runner.ledger import Ledger
from harness.runner.neighbours import Neighbours
from harness.runner.progress import Forecast
from harness.stats import intervals
from harness.stats.schedule import schedule_for, turn_for


def _racing(lanes: Sequence[Lane]) -> list[Lane]:
    return [lane for lane in lanes if lane.racing]


def _each(lanes: Sequence[Lane], step: Callable[[Lane], object]) -> None:
    for lane in _racing(lanes):
        try:
            step(lane)
        except Failure as failure:
            lane.fail(failure)


def _recheck(lane: Lane) -> None:
    if wrong := lane.ask("recheck", "verify")["row"]:
        lane.record(**wrong)
    lane.stop()


def _restart(lanes: Sequence[Lane]) -> None:
    _each(lanes, Lane.spawn)  # they import torch side by side, then load one by one
    _each(lanes, lambda lane: (lane.load(), lane.ask("warm_up", "run")))


def _round(lanes: Sequence[Lane], generation: int, number: int) -> list[Sample]:
    samples: list[Sample] = []

    def take_turn(lane: Lane) -> None:
        calls = lane.ask("turn", "run", quiet=True, **asdict(turn_for(lane.call_s)))["calls"]
        samples.extend(Sample(lane.row.case, generation, number, index, *call) for index, call in enumerate(calls))

    _each(lanes, take_turn)
    return samples


def _score(lanes: Sequence[Lane], ledger: Ledger, verdicts: bool, busy: bool) -> None:
    baseline = lanes[0]
    for lane in _racing(lanes):
        if not (samples := ledger.samples_of(lane.row)):
            continue
        times = {"latency_ms": 50, "p90_ms": 90, "p99_ms": 99}
        fields: dict[str, Any] = {name: intervals.percentile_ms(samples, percent) for name, percent in times.items()}
        if baseline.racing and (speedup := intervals.speedup(ledger.samples_of(baseline.row), samples)):
            verdict = "unclear" if busy else speedup.verdict
            fields |= {
                "baseline": baseline.row.case,
                "speedup": speedup.ratio,
                "speedup_low": speedup.low,
                "speedup_high": speedup.high,
                "verdict": verdict if verdicts and lane.row.status == "ok" else None,
            }
        lane.record(**fields)


def expect(heat: Heat, forecast: Forecast) -> None:
    count = sum(not facts.unavailable for facts in heat.survey.backends.values())
    if count:
        guess = schedule_for([heat.call_s] * count, count * (4 + heat.call_s), heat.plan.quick)
        forecast.expect(heat.spec.name, "timing", guess.seconds)


def race(heat: Heat, lanes: Sequence[Lane], ledger: Ledger, forecast: Forecast, shuffler: random.Random) -> None:
    """The first lane is the baseline. The workers that were verified are the first generation."""
    if not (starters := _racing(lanes)):
        return
    model, quick = heat.spec.name, heat.plan.quick
    schedule = schedule_for([lane.call_s for lane in starters], sum(lane.start_s for lane in starters), quick)
    total = schedule.generations * schedule.rounds
    neighbours = Neighbours(heat.plan.threads)
    forecast.drop(model)
    finished = False
    try:
        for generation in range(schedule.generations):
            numbers = range(generation * schedule.rounds, (generation + 1) * schedule.rounds)
            label = f"timing, generation {generation + 1} of {schedule.generations}"
            forecast.begin(model, label, schedule.seconds * (1 - numbers[0] / total))
            if generation:
                _restart(lanes)
            with neighbours.watching([lane.worker for lane in lanes if lane.worker]):
                for number in numbers:
                    ledger.add_round(_round(shuffler.sample(lanes, len(lanes)), generation, number))
                    heat.crew.tick()
            _each(lanes, _recheck)
        finished = True
    finally:  # an interrupted race keeps the times that it has, without verdicts
        if neighbours.heavy:
            ledger.warn(
                f"{model}: other programs kept {neighbours.cores_taken:.1f} cores busy during timing, so no verdict "
                "can be trusted; run again on an idle machine."
            )
        _score(lanes, ledger, verdicts=finished and not quick, busy=neighbours.heavy)
