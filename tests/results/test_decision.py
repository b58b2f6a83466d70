"""The choice of a row under --max-latency."""

from dataclasses import replace

from harness.core.arguments import Arguments
from harness.core.rows import Sample
from harness.report import decisions, next_steps, page
from harness.results import decision
from harness.runner.timing import ranking
from harness.runner.timing.pairs import Pairs


def swept(fake_runs, limit_ms, times):
    """`times` has the median and the p90 of each backend, batch and length."""
    run = fake_runs.add(plan={"max_latency_ms": limit_ms})
    run.rows = [
        replace(
            run.rows[0],
            **{"case": f"net/{name}/{batch}/{length}", "backend": name, "batch": batch, "dims": f"length={length}"},
            examples_per_s=1e3 * batch / median,
            **{"latency_ms": median, "p90_ms": p90, "status": "unverified" if name == "unsure" else "ok"},
        )
        for (name, batch, length), (median, p90) in times.items()
    ]
    return run


TIMES = {
    ("eager", 1, 16): (5, 6),
    ("tvm", 4, 16): (10, 12),
    ("eager", 8, 16): (20.5, 21),
    ("tvm", 16, 16): (19, 25),
    ("unsure", 64, 16): (2, 3),
    ("tvm", 1, 256): (30, 33),
}


def test_each_length_gets_the_correct_row_with_the_most_throughput_whose_p90_fits(fake_runs):
    short, long = decision.of(run := swept(fake_runs, 22, TIMES))
    assert (short.best.row.case, long.best) == ("net/tvm/4/16", None)
    assert decisions.sentence(short).endswith(
        "400 examples/s (p90 12.0 ms); eager, fp32, batch 8, 2 threads is within 5% of that"
    )
    assert "nothing fits; the nearest is tvm" in decisions.sentence(long)
    assert [dot.name for dot in decisions.chart(short).dots if dot.chosen] == ["tvm b4"]
    assert "length 16, within 22 ms" in page.write([run], fake_runs.reports).read_text()
    assert " net tvm deploy" in next_steps.advice(run, Arguments(["net.py"]))[-1]


def test_without_a_p90_the_slowest_call_must_fit(fake_runs):
    run = fake_runs.add(trials=3, plan={"max_latency_ms": 1000})
    (choice,) = decision.of(run)
    assert choice.best.row.p90_ms is None
    assert choice.best.tail_ms == max(call.duration_ns for call in run.samples[choice.best.row.case]) / 1e6


def test_disturbed_timing_gives_no_choice(fake_runs, command):
    for limit_ms in (1, 1000):
        run = fake_runs.add_disturbed(plan={"max_latency_ms": limit_ms})
        (choice,) = decision.of(run)
        assert (choice.best, choice.conclusion.exit_status, choice.as_json()["case"]) == (None, 3, None)
        shown = command("run", "--resume", run.id, status=3).out + page.write([run], fake_runs.reports).read_text()
        assert "could not tell" in shown
        assert not any(words in shown for words in ("othing fits", "most throughput", "torchderby save"))


def test_throughput_counts_the_slow_calls(fake_runs):
    row = replace(fake_runs.add().rows[0], batch=4)
    calls = [Sample(row.case, 0, 0, index, 0, ms * 10**6) for index, ms in enumerate((1, 1, 1, 13))]
    scored = ranking.score([row], row, Pairs({row.case: calls}, {row.case: None}), False, ())[row.case]
    assert (scored.latency_ms, scored.examples_per_s) == (1, 1000)
