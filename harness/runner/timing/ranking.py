"""Turn a model's samples into each row's times, speed-up, verdict and rank, and into warnings about drift."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from harness.core.rows import Row, Sample
from harness.results.stats import drift, intervals
from harness.runner.timing.pairs import Pairs, Samples

_GPU_BUSY_FRACTION = 0.75  # A GPU that works for less than this fraction of a call is waiting for the host.
_LAUNCH_BOUND_NOTE = (
    "The GPU spends much of each call waiting for kernel launches, so its time depends on this machine's CPU."
)


def _with_times(row: Row, samples: list[Sample]) -> Row:
    return replace(
        row,
        latency_ms=intervals.latency_ms(samples),
        p90_ms=intervals.percentile_ms(samples, 90),
        p99_ms=intervals.percentile_ms(samples, 99),
        examples_per_s=(row.batch or 1) * intervals.calls_per_s(samples),
    )


def _with_speedup(row: Row, baseline_row: Row, pairs: Pairs, verdicts: bool, withheld: bool) -> Row:
    """Return the row with its speed-up over the baseline, and with a verdict if `verdicts` is true.

    If `withheld` is true, the timing was disturbed, so the row gets no speed-up and its verdict is "unclear".
    """
    baseline = baseline_row.case
    speedup = pairs.speedup(baseline, row.case)
    if speedup is None:
        return replace(row, verdict="unclear") if withheld and verdicts and row.status == "ok" else row
    row = replace(row, baseline=baseline, baseline_label=baseline_row.label)
    if verdicts and row.status == "ok":
        row = replace(row, verdict="unclear" if withheld else speedup.verdict)
    if withheld:
        return row
    if (noise := speedup.noise) and row.case != baseline:
        row = replace(row, noise_call=noise.call, noise_round=noise.round, noise_process=noise.process)
    return replace(row, speedup=speedup.ratio, speedup_low=speedup.low, speedup_high=speedup.high)


def _with_ranks(rows: Sequence[Row], pairs: Pairs) -> list[Row]:
    """Return the rows with their ranks and their ratios to the fastest row, or unchanged if a pair cannot be compared.

    Each pair of cases is compared in the rounds that both took part in. All the cases that are not clearly slower than
    the fastest share first place. The rank of any other case is 1 plus the number of cases that are clearly faster.
    """
    cases = [row.case for row in rows]
    # The entry for (case, rival) is the speed-up of `case` over `rival`.
    versus = {(case, rival): speedup for case in cases for rival in cases if (speedup := pairs.speedup(rival, case))}
    if not versus or len(versus) < len(cases) ** 2:
        return list(rows)
    faster_count = {case: sum(versus[rival, case].verdict == "faster" for rival in cases) for case in cases}
    fastest = min(cases, key=lambda case: (faster_count[case], -versus[case, cases[0]].ratio))
    ranked = []
    for row in rows:
        rank = 1 + faster_count[row.case] if versus[fastest, row.case].verdict == "faster" else 1
        gap = versus[row.case, fastest]
        ranked.append(replace(row, rank=rank, vs_fastest=gap.ratio, vs_fastest_low=gap.low, vs_fastest_high=gap.high))
    return ranked


def score(rows: Sequence[Row], baseline: Row, pairs: Pairs, verdicts: bool, bad: Collection[str]) -> dict[str, Row]:
    """Return the rows that have samples, by case id, with their times and speed-ups.

    Rows get verdicts and ranks only if `verdicts` is true. `bad` holds the ids of the cases whose timing was disturbed,
    and no ratio is computed from such a case.
    """
    timed = [_with_times(row, pairs.samples[row.case]) for row in rows if pairs.samples[row.case]]
    withheld = {row.case for row in timed if row.case in bad or baseline.case in bad}
    scored = {row.case: _with_speedup(row, baseline, pairs, verdicts, row.case in withheld) for row in timed}
    ranked = [row for row in scored.values() if row.status == "ok" and row.case not in withheld]
    alone = withheld and len(ranked) == 1  # The row would rank first only because its rivals were withheld.
    if verdicts and not alone:
        scored |= {row.case: row for row in _with_ranks(ranked, pairs)}
    return scored


def with_launch_note(row: Row) -> Row:
    """Return the row with a note if its GPU spends much of each call waiting for kernel launches."""
    if row.device_ms is None or row.latency_ms is None or row.device_ms >= _GPU_BUSY_FRACTION * row.latency_ms:
        return row
    if row.examples_timed and row.scope and any(entry.least != entry.most for entry in row.scope.inputs):
        return row  # The GPU's own time is for one length, and the latency is for a mix of lengths.
    return row.with_notes(row.current_note, _LAUNCH_BOUND_NOTE)


def drift_warnings(rows: Sequence[Row], samples: Samples) -> Iterator[str]:
    """Yield warnings about times that drifted within each process, or from the run's first round to its last."""
    within_process = {row.backend: change for row in rows if (change := drift.within_processes(samples[row.case]))}
    across_run = {row.backend: change for row in rows if (change := drift.across_run(samples[row.case]))}
    warming = drift.warming_up(samples)
    for row in rows:
        if fall := warming.get(row.case):
            yield (
                f"{row.backend} was still warming up: its time drifted by {fall:+.0%} within each process, so it "
                "gets no speed-up; make it finish warming up in its first calls."
            )
        elif (change := within_process.get(row.backend, 0)) > 0:
            remedy = "look for a leak, or state that grows"
            yield f"{row.backend}'s time drifted by {change:+.0%} within each process; {remedy}."
    if across_run:
        changes = ", ".join(f"{change:+.0%} for {backend}" for backend, change in across_run.items())
        yield (
            f"times drifted from the first round to the last, by {changes}. Speed-ups cancel a drift that all share, "
            "but latencies do not; let the machine settle, or fix its clock speed."
        )
