"""The functions that run on a node, inside a Ray task."""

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
from harness.runner.options import run_options
from harness.runner.options.run_options import RunOptions
from harness.runner.planning import capabilities
from harness.runner.processes.scratch import Scratch
from harness.runner.processes.workers import WorkerPool
from harness.runner.progress import Progress

Send = Callable[[Any], None]


@dataclass(frozen=True)
class NodeUpdate:
    """What a node has stored since its last update. All of a model's samples are sent at once, with its timed rows."""

    setup: Setup
    rows: list[Row]
    files: dict[str, bytes]  # the content of each new or changed file, by its path in the run's folder
    samples: list[Sample]
    control: list[Sample]  # the control workload's samples


def our_code() -> str:
    """Return a hash of torchderby's source, which must be the same on the driver and on every node."""
    return digest.of_sources(PACKAGES)


def describe(send: Send, node: Node, code: str) -> None:
    """Send this node's platform. `code` is the driver's `our_code()`, which the node's must match."""
    if code != our_code():
        raise HarnessError("its torchderby differs from this machine's; install the same version there")
    with WorkerPool(threads=1) as pool, MachineLock(run_options.lock_file(None), Progress()).building():
        send(capabilities.describe_machine(pool, [], None).platform)


class _Relay(Progress):
    """Sends the driver a `NodeUpdate` whenever the pipeline has stored new rows. `kept` rows are not sent again."""

    def __init__(self, send: Send, kept: Sequence[Row]) -> None:
        self._send = send
        self._sent_rows = list(kept)
        self._run: Run | None = None
        self._sent_files: set[tuple[Path, int]] = set()

    def _new_files(self, folder: Path) -> dict[str, bytes]:
        """Return the content of each file in the run's subfolders that is new or has changed since the last update."""
        versions = {(file, file.stat().st_mtime_ns) for file in folder.glob("*/**/*") if file.is_file()}
        new = versions - self._sent_files
        self._sent_files = versions
        return {file.relative_to(folder).as_posix(): file.read_bytes() for file, _ in new}

    def pass_on(self, always: bool = False) -> None:
        """Send an update if a row has changed, or in any case if `always` is true."""
        if (run := self._run) is None:
            return
        rows = [row for row in run.rows if row not in self._sent_rows]
        if not rows and not always:
            return
        self._sent_rows = list(run.rows)
        stored = Run(run.folder, run.manifest)  # A new `Run` reads the samples from disk again.
        titles = {row.title for row in rows if row.latency_ms is not None}
        samples = [sample for row in run.rows if row.title in titles for sample in stored.samples.get(row.case, ())]
        parts = (calls for title in titles for calls in control_parts(title, stored.control_samples).values())
        control = [sample for calls in parts for sample in calls]
        setup = copy.deepcopy(run.manifest.setup)  # The run goes on changing its setup in place.
        self._send(NodeUpdate(setup, rows, self._new_files(run.folder), samples, control))

    def opened(self, run: Run) -> None:
        self._run = run
        self.pass_on(always=True)

    def result(self, row: Row) -> None:
        self.pass_on()

    def stage(self, label: str, seconds_left: float | None = None) -> None:
        self.pass_on()


def _for_this_node(options: RunOptions, node: Node, root: Path) -> RunOptions:
    """Return the options with the paths of the unpacked files, and with this node's threads, cache and lock."""
    move = partial(file_transfer.place, root / "files")
    threads = min(machine.usable_threads(), int(node.cpus))
    configs = (config if config.threads_asked else replace(config, threads=threads) for config in options.configs)
    return replace(
        options,
        configs=tuple(config.moved(move, pythons=False) for config in configs),
        folder=Path(move(str(options.folder))),
        python_path=tuple(map(move, options.python_path)),
        results=root / "results",
        cache=run_options.cache_folder(None),
        lock=run_options.lock_file(None),
    )


def run(send: Send, node: Node, options: RunOptions, uploads: Sequence[Sequence[Any]], kept: Sequence[Row]) -> None:
    """Unpack the user's files, run the pipeline for one model, and send the results as they are stored.

    `uploads` holds references to chunks in Ray's object store. `kept` holds the rows of the cases that are finished.
    """
    with Scratch() as temporary:
        for upload in uploads:
            file_transfer.unpack(map(ray.get, upload), temporary.scratch / "files")
        relay = _Relay(send, kept)
        pipeline.execute(_for_this_node(options, node, temporary.scratch), relay, None, kept=kept)
        relay.pass_on(always=True)
