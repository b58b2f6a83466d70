"""Many cases of stat model."""

import pytest

from harness import BadInput
from harness.core.protocol import LoadModel
from harness.results import runs
from harness.runner.progress import Progress
from harness.runner.storing import opening, resume

BATCHES = ",".join(map(str, range(1, 11)))


class Watcher(Progress):
    def __init__(self, results):
        self.results, self.seen = results, []

    def stage(self, label, seconds_left=None):
        self.seen.append((label, len(list(self.results.glob("*/run.json")))))

    def begin_model(self, label, rows):
        self.stage(label)


def test_it_is_stored_and_shown_before_its_models_load(fake):
    result = fake.run("tvm", verb="check", batch=BATCHES, watcher=(watcher := Watcher(fake.folder / "results")))
    assert watcher.seen[0] == ("resnet50, batch 1: loading, 1 of 10", 1)
    assert ("resnet50, batch 10: 10 of 10", 1) in watcher.seen
    stored = runs.read(result.run.folder)
    assert (len(stored.rows), {model.digest for model in stored.manifest.plan.models}) == (20, {"d"})
    assert [path.name for path in result.run.folder.iterdir() if path.name == resume.NAME] == []


def test_it_can_be_resumed_if_it_stops_while_they_load(fake):
    fake.raises = {LoadModel: KeyboardInterrupt()}
    with pytest.raises(opening.Interrupted) as raised:
        fake.run("tvm", verb="check", batch=BATCHES)
    stopped = runs.read(raised.value.run.folder)
    assert [model.title for model in stopped.manifest.plan.models] == [f"resnet50, batch {n}" for n in range(1, 11)]
    fake.raises = {}
    result = fake.run("tvm", verb="check", batch=BATCHES, resumed=stopped).run
    assert (result.id, result.manifest.finished, len(result.rows)) == (stopped.id, True, 20)


def test_bad_input_leaves_no_run(fake):
    fake.raises = {LoadModel: fake.failure("load")}
    with pytest.raises(BadInput):
        fake.run("tvm", batch=BATCHES)
    assert not list((fake.folder / "results").iterdir())


LOOKS_AT_THE_SNAPSHOTS = """
import pathlib, tempfile
def compile(module, example_inputs):
    snapshots = [path.stat() for path in pathlib.Path(tempfile.gettempdir()).parents[1].glob("*/workload.pt")]
    assert (len(snapshots), len({stat.st_ino for stat in snapshots})) == (3, 1)
    return module
"""


@pytest.mark.slow
@pytest.mark.own_cache
def test_cases_share_their_weights_on_disk(sandbox):
    sandbox.write(
        "net.py", "import torch\ndef build(): return torch.nn.Linear(600, 600).eval(), (torch.randn(1, 600),)"
    )
    sandbox.race("check", "net.py", "--batch=1,2,3", backends=[sandbox.write("looks.py", LOOKS_AT_THE_SNAPSHOTS)])
    cached = [path.stat() for path in sandbox.cache.rglob("model.pt")]
    assert (len(cached), len({stat.st_ino for stat in cached})) == (3, 1)
