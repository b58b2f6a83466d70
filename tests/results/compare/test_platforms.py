"""Runs on two kinds of machine at once, joined from simulated runs on each."""

import shutil
from dataclasses import replace
from itertools import chain

import pytest

from harness.core.manifest import Cluster, Unit
from harness.results import runs


def add(fake_runs, slow_times=None, on="each", models=("net", "net")):
    """`slow_times` are those of the machine that takes three times as long for everything."""
    parts = [
        fake_runs.add(times, pace, model, machine={"name": name, "cpu": name})
        for name, times, pace, model in zip(("fast", "slow"), (None, slow_times), (1, 3), models, strict=True)
    ]
    platforms = {part.manifest.machine.name: part for part in parts}
    units = [
        Unit(
            model=model,
            machine=None,
            platform=name,
            plan=part.manifest.plan,
            begun=True,
            finished=True,
            warning_notes=[],
        )
        for model, (name, part) in zip(models, platforms.items(), strict=True)
    ]
    described = {name: part.manifest.platform for name, part in platforms.items()}
    cluster = Cluster(on=on, device=None, platforms=described, units=units, warning_notes=[])
    manifest = replace(parts[0].manifest.with_setup(cluster.setup_of(units)), cluster=cluster)
    run = runs.Run(fake_runs.results / "joined", manifest)
    run.save_manifest()
    for name, part in platforms.items():
        rows = [replace(row, platform=name) for row in part.rows]
        run.put(*rows)
        run.put_samples([*chain(*part.samples.values())], [*chain(*part.control_samples.values())], of=rows)
        shutil.rmtree(part.folder)
    return runs.read(run.folder.rename(parts[0].folder))


def test_each_machine_is_compared_with_itself(fake_runs, command):
    first, second, third = add(fake_runs), add(fake_runs), add(fake_runs, {"inductor": 13})
    changes = command.json("compare", "--since", first.id, status=1)["changes"]
    found = {(one["machine"], one["backend"]): one for one in changes}
    assert [key for key, one in found.items() if one["change"] == "slower"] == [("slow", "inductor")]
    assert (len(changes), found["slow", "inductor"]["ratio"]) == (4, pytest.approx(1.3, rel=0.05))
    assert found["slow", "inductor"]["last_good"] == f"{second.id}-slow"
    assert "net on inductor (slow) is slower" in command("compare", "previous", "latest", status=1).out
    assert len(command.json("compare", f"{first.id}-fast", f"{third.id}-fast")["changes"]) == 2


def test_a_model_that_moved_to_other_hardware_gets_no_verdict_on_time(fake_runs, command):
    add(fake_runs, on="once", models=("net", "other"))
    add(fake_runs, {"inductor": "failed"}, on="once", models=("other", "net"))
    changes = command.json("compare", "previous", "latest", status=1)["changes"]
    assert [(one["change"], one["ratio"]) for one in changes] == [("broke", None)] + [("unclear", None)] * 3


def test_each_machine_has_its_own_history(fake_runs, command):
    first, second = add(fake_runs), add(fake_runs)
    assert command.json("publish")["runs"] == [
        f"{run.id}-{name}" for run in (first, second) for name in ("fast", "slow")
    ]
    assert {folder.name for folder in (fake_runs.reports / "history").iterdir()} == {"fast", "slow"}
    assert f"{first.id}-slow" in (fake_runs.reports / f"{second.id}-slow" / "changes.html").read_text()
    assert not (fake_runs.reports / f"{first.id}-slow" / "changes.html").exists()
    assert "on each machine" in (fake_runs.reports / second.id / "index.html").read_text()
