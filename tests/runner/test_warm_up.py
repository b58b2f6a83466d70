"""The work that a runtime does once in each process is not timed."""

import pandas as pd
import pytest

pytestmark = pytest.mark.slow

# This backend is so slow that its turns have no discarded calls of their own.
SLOW = """
import itertools, time
def compile(module, example_inputs):
    numbers = itertools.count(1)
    def run(x):
        if next(numbers) <= 2:
            with open("early.txt", "a") as file:
                print(time.perf_counter_ns(), file=file)
        time.sleep(0.5)
        return module(x)
    return run
"""


def test_the_first_two_calls_of_a_process_are_never_timed(sandbox):
    folder, rows = sandbox.race("run", "tiny.py", "--quick", "--inputs=2", backends=[sandbox.write("slow.py", SLOW)])
    samples = pd.read_parquet(folder / "samples.parquet")
    samples = samples[samples.case == rows["tiny", "slow"]["case"]]
    early = [int(line) for line in (sandbox.folder / "early.txt").read_text().split()]
    assert len(early) == 2 * samples.process.nunique() == 6
    for instant in early:
        assert not (instant - samples.started_ns).between(0, samples.duration_ns).any()
