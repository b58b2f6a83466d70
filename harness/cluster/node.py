"""What runs on a node, inside a Ray task."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import ray

from harness import pipeline
from harness.cluster import file_transfer
from harness.cluster.dispatch import Node
from harness.core import digest
from harness.core.errors import HarnessError
from harness.core.manifest import Setup
from harness.core.paths import PACKAGES
from harness.core.rows import Row, Sample, control_parts
from harness.results.runs import Run
from harness.runner.host import machine
from harness.runner.host.lock import MachineLock
from harness.runner.options import run_options as planning
from harness.runner.options.run_options import RunOptions
from harness.runner.planning import capabilities
from harness.runner.processes.scratch import Scratch
from harness.runner.processes.workers import WorkerPool
from harness.runner.progress import Progress

Send = Callable[[Any], None]


@dataclass(frozen=True)
class NodeUpdate:
    """What a unit has stored since its last update. A model's samples come whole, with its times."""

    setup: Setup
    rows: list[Row]
    files: dict[str, bytes]
    samples: list[Sample]
    control: list[Sample]


def our_code() -> str:
    return digest.of_sources(PACKAGES)


def describe(send: Send, node: Node, code: str) -> None:
    if code != our_code():
        raise HarnessError("it has another torchderby; install the same one there")
    with WorkerPool(threads=1) as pool, MachineLock(planning.lock_file(None), Progress()).building():
        send(capabilities.take(pool, [], None).platform)


class _Relay(Progress):
    def __init__(self, send: Send, known: Sequence[Row]) -> None:
        self._send, self._known = send, list(known)
        self._run: Run | None = None
        self._files: set[tuple[Path, int]] = set()

    def _new_files(self, folder: Path) -> dict[str, bytes]:
        versions = {(file, file.stat().st_mtime_ns) for file in folder.glob("*/**/*") if file.is_file()}
        new, self._files = versions - self._files, versions
        return {file.relative_to(folder).as_posix(): file.read_bytes() for file, _ in new}

    def pass_on(self, always: bool = False) -> None:
        if (run := self._run) is None:
            return
        rows = [row for row in run.rows if row not in self._known]
        if not rows and not always:
            return
        self._known, stored = list(run.rows), Run(run.folder, run.manifest)  # which reads the samples reload_module
        titles = {row.title for row in rows if row.latency_ms is not None}
        samples = [one for row in run.rows if row.title in titles for one in stored.samples.get(row.case, ())]
        parts = (calls for title in titles for calls in control_parts(title, stored.control_samples).values())
        control = [one for calls in parts for one in calls]
        setup = copy.deepcopy(run.manifest.setup)  # the run changes its own in place
        self._send(NodeUpdate(setup, rows, self._new_files(run.folder), samples, control))

    def opened(self, run: Run) -> None:
        self._run = run
        self.pass_on(always=True)

    def result(self, row: Row) -> None:
        self.pass_on()

    def stage(self, label: str, seconds_left: float | None = None) -> None:
        self.pass_on()


def _for_this_node(options: RunOptions, node: Node, root: Path) -> RunOptions:
    """With the user's files where they were unpacked, and this node's own threads, cache and lock."""
    move, threads = partial(file_transfer.place, root / "files"), min(machine.usable_threads(), int(node.cpus))
    configs = (one if one.threads_asked else replace(one, threads=threads) for one in options.configs)
    return replace(
        options,
        configs=tuple(one.moved(move, pythons=False) for one in configs),
        folder=Path(move(str(options.folder))),
        python_path=tuple(map(move, options.python_path)),
        results=root / "results",
        cache=planning.cache_folder(None),
        lock=planning.lock_file(None),
    )


def run(send: Send, node: Node, options: RunOptions, uploads: Sequence[Sequence[Any]], kept: Sequence[Row]) -> None:
    """`uploads` hold references to chunks in Ray's object store."""
    with Scratch() as temporary:
        for upload in uploads:
            file_transfer.unpack(map(ray.get, upload), temporary.scratch / "files")
        relay = _Relay(send, kept)
        pipeline.execute(_for_this_node(options, node, temporary.scratch), relay, None, kept=kept)
        relay.pass_on(always=True)
