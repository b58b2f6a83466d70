"""A model's samples to each row's times, verdict and rank, and to warnings about them."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from harness.core.rows import Row, Sample
from harness.results.stats import drift, intervals

Samples = dict[str, list[Sample]]  # by case

_BUSY = 0.75  # of a call; a GPU that works for less of it is waiting for the host
_LAUNCH_BOUND = (
    "The GPU spends much of each call waiting for kernel launches, so its time depends on this machine's CPU."
)


def _with_times(row: Row, samples: list[Sample]) -> Row:
    median_ms = intervals.percentile_ms(samples, 50)
    per_s = 1e3 * row.batch / median_ms if row.batch and median_ms else None
    return replace(
        row,
        latency_ms=median_ms,
        p90_ms=intervals.percentile_ms(samples, 90),
        p99_ms=intervals.percentile_ms(samples, 99),
        examples_per_s=per_s,
    )


def _with_speedup(row: Row, baseline_row: Row, samples: Samples, verdicts: bool, withheld: bool) -> Row:
    baseline = baseline_row.case
    found = intervals.speedup(samples.get(baseline, ()), samples[row.case])
    if found is None:
        return row
    row = replace(row, baseline=baseline, baseline_label=baseline_row.label)
    if verdicts and row.status == "ok":
        row = replace(row, verdict="unclear" if withheld else found.verdict)
    if withheld:
        return row
    if (noise := found.noise) and row.case != baseline:
        row = replace(row, noise_call=noise.call, noise_round=noise.round, noise_process=noise.process)
    return replace(row, speedup=found.ratio, speedup_low=found.low, speedup_high=found.high)


def _with_ranks(rows: Sequence[Row], samples: Samples) -> list[Row]:
    """Every pair is compared in the rounds that they shared. Those that are not clearly slower than the fastest
    share first place, and below that a rank counts those that are clearly faster.
    """
    cases = [row.case for row in rows]
    pairs = {(one, other): intervals.speedup(samples[other], samples[one]) for one in cases for other in cases}
    versus = {pair: found for pair, found in pairs.items() if found}
    if not versus or len(versus) < len(pairs):
        return list(rows)
    ahead = {one: sum(versus[other, one].verdict == "faster" for other in cases) for one in cases}
    fastest = min(cases, key=lambda one: (ahead[one], -versus[one, cases[0]].ratio))
    ranked = []
    for row in rows:
        rank = 1 + ahead[row.case] if versus[fastest, row.case].verdict == "faster" else 1
        gap = versus[row.case, fastest]
        ranked.append(replace(row, rank=rank, vs_fastest=gap.ratio, vs_fastest_low=gap.low, vs_fastest_high=gap.high))
    return ranked


def score(rows: Sequence[Row], baseline: Row, samples: Samples, verdicts: bool, bad: Collection[str]) -> dict[str, Row]:
    """The rows that have samples, with their times, by case. No ratio rests on a case whose timing is `bad`."""
    timed = [_with_times(row, samples[row.case]) for row in rows if samples[row.case]]
    withheld = {row.case for row in timed if row.case in bad or baseline.case in bad}
    scored = {row.case: _with_speedup(row, baseline, samples, verdicts, row.case in withheld) for row in timed}
    ranked = [row for row in scored.values() if row.status == "ok" and row.case not in withheld]
    alone = withheld and len(ranked) == 1  # it would come first for lack of others
    if verdicts and not alone:
        scored |= {row.case: row for row in _with_ranks(ranked, samples)}
    return scored


def with_launch_note(row: Row) -> Row:
    if row.device_ms is None or row.latency_ms is None or row.device_ms >= _BUSY * row.latency_ms:
        return row
    return row.with_notes(row.own_note, _LAUNCH_BOUND)


def drift_warnings(rows: Sequence[Row], samples: Samples) -> Iterator[str]:
    inside = {row.backend: change for row in rows if (change := drift.within_processes(samples[row.case]))}
    across = {row.backend: change for row in rows if (change := drift.across_run(samples[row.case]))}
    warming = drift.warming_up(samples)
    for row in rows:
        if fall := warming.get(row.case):
            yield (
                f"{row.backend} was still warming up: its time drifted by {fall:+.0%} within each process, so it "
                "gets no speed-up; let it finish that in its first calls."
            )
        elif (change := inside.get(row.backend, 0)) > 0:
            remedy = "look for a leak, or state that grows"
            yield f"{row.backend}'s time drifted by {change:+.0%} within each process; {remedy}."
    if across:
        changes = ", ".join(f"{change:+.0%} for {backend}" for backend, change in across.items())
        yield (
            f"times drifted from the first round to the last, by {changes}. Speed-ups cancel a drift that all share, "
            "but latencies do not; let the machine settle, or fix its clock speed."
        )
