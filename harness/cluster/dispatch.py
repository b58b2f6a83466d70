"""Hand tasks to Ray, which places them, and pass on what they send. All that is ours here is the deadlines."""

import queue
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import ray
from ray import exceptions

from harness.core import private_api
from harness.core.errors import HarnessError, one_line

SILENCE_S = 60.0  # after which a node counts as frozen
_HEAD_S = 30.0  # Ray ends this process, with status 1, after 60 s without its head
_HEARTBEAT_S = 5.0
_POLL_S = 1.0
# Every node has one of each resource with this prefix, without being told. Ray Serve spreads its replicas by it too.
_NODE_RESOURCE = f"{private_api.require('ray._raylet:IMPLICIT_RESOURCE_PREFIX')}torchderby"


class Node(NamedTuple):
    id: str
    cpus: float
    gpus: float

    def __str__(self) -> str:
        return f"node {self.id[:8]}"


@dataclass(eq=False)
class Task:
    """`work(send, node, *arguments())` runs on one of `nodes`.

    If it is `alone`, it waits until it has a node to itself, and if that is lost, it gets one more try on another.
    """

    work: Callable[..., None]
    arguments: Callable[[], tuple[Any, ...]]
    nodes: Sequence[Node]
    alone: bool = True
    gpu: bool = False
    losses: list["Loss"] = field(default_factory=list)
    node: Node | None = None
    last_message: float = 0.0


class Began(NamedTuple):
    node: Node


class Loss(NamedTuple):
    """One failed attempt at a task. `node` is None if no node had begun it."""

    node: Node | None
    why: str

    def __str__(self) -> str:
        return f"{self.node}: {self.why}" if self.node else self.why


class Lost(NamedTuple):
    why: str
    again: bool


class Finished(NamedTuple):
    pass


def alive() -> list[Node]:
    """Those that take work. A head that is only to manage has no CPUs."""
    answers: queue.SimpleQueue[Any] = queue.SimpleQueue()
    threading.Thread(target=lambda: answers.put(ray.nodes()), daemon=True).start()
    try:
        listed = answers.get(timeout=_HEAD_S)
    except queue.Empty:
        raise HarnessError(f"the cluster's head has not answered for {_HEAD_S:g} s; start the cluster again") from None
    found = [(node["NodeID"], node["Resources"]) for node in listed if node["Alive"]]
    return [Node(name, has["CPU"], has.get("GPU", 0)) for name, has in found if has.get("CPU", 0) >= 1]


def _task(work: Callable[..., None], nodes: Sequence[Node], arguments: tuple[Any, ...]) -> Iterator[Any]:
    """On the node. None is a sign of life."""
    node = next(node for node in nodes if node.id == ray.get_runtime_context().get_node_id())
    yield Began(node)
    messages: queue.SimpleQueue[Any] = queue.SimpleQueue()
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(work, messages.put, node, *arguments)
        future.add_done_callback(lambda _: messages.put(Finished()))
        while True:
            message = None
            with suppress(queue.Empty):
                message = messages.get(timeout=_HEARTBEAT_S)
            if isinstance(message, Finished):
                future.result()
                return
            yield message


def _cause(error: BaseException) -> str:
    if isinstance(error, exceptions.RayTaskError):
        return one_line(error.cause)
    if isinstance(error, exceptions.NodeDiedError | exceptions.WorkerCrashedError):
        return "it died"
    return one_line(error)


class Dispatch:
    """Iterating gives each task with each of its messages: `Began`, its own, and then `Finished` or `Lost`."""

    def __init__(
        self, tasks: Sequence[Task], tick: Callable[[], None] = lambda: None, silence_s: float = SILENCE_S
    ) -> None:
        self._tasks, self._tick, self._silence_s = tasks, tick, silence_s
        self._remote = ray.remote(max_retries=0)(_task)
        self._streams: dict[Any, Task] = {}
        self._frozen: set[Node] = set()

    def _submit(self, task: Task) -> None:
        cpus, gpus = 0, 0.01  # without a share of a GPU, Ray may hide it
        if task.alone:
            cpus, gpus = int(min(node.cpus for node in task.nodes)), 1
        placed = self._remote.options(
            label_selector={"ray.io/node-id": f"in({','.join(node.id for node in task.nodes)})"},
            resources={_NODE_RESOURCE: 1} if task.alone else {},
            num_cpus=cpus,
            num_gpus=gpus if task.gpu else 0,
        )
        task.node, task.last_message = None, time.monotonic()
        self._streams[placed.remote(task.work, task.nodes, task.arguments())] = task

    def _lose(self, stream: Any, why: str) -> tuple[Task, Lost]:
        task = self._streams.pop(stream)
        ray.cancel(stream, force=True)
        task.losses.append(Loss(task.node, why))
        usable = set(alive()) - self._frozen - {task.node}
        task.nodes = [node for node in task.nodes if node in usable]
        again = task.alone and len(task.losses) == 1 and bool(task.nodes)
        if again:
            self._submit(task)
        return task, Lost(str(task.losses[-1]), again)

    def _read(self, stream: Any) -> Iterator[tuple[Task, Any]]:
        task = self._streams[stream]
        try:
            message = ray.get(next(stream), timeout=self._silence_s)
        except StopIteration:
            yield self._streams.pop(stream), Finished()
        except exceptions.RayError as error:
            yield self._lose(stream, _cause(error))
        else:
            task.last_message = time.monotonic()
            if isinstance(message, Began):
                task.node = message.node
                self._frozen.discard(task.node)
            if message is not None:
                yield task, message

    def _overdue(self, idle: Sequence[Any], since: float) -> Iterator[tuple[Task, Lost]]:
        """Ray takes minutes to give up on a frozen node, and never gives up on a task that has nowhere to go."""
        usable = set(alive())
        for stream in idle:
            task = self._streams[stream]
            if task.node and task.node not in usable:
                yield self._lose(stream, "it died")
            elif (task.node or not task.alone) and since - task.last_message > self._silence_s:
                self._frozen.update(filter(None, [task.node]))
                yield self._lose(stream, f"it was silent for {self._silence_s:g} s")
            elif not task.node and (usable - self._frozen).isdisjoint(task.nodes):
                yield self._lose(stream, "no node that could run it is left")

    def __iter__(self) -> Iterator[tuple[Task, Any]]:
        try:
            for task in self._tasks:
                self._submit(task)
            checked = time.monotonic()
            while streams := list(self._streams):
                for stream in ray.wait(streams, timeout=_POLL_S, fetch_local=False)[0]:
                    yield from self._read(stream)
                if (now := time.monotonic()) - checked > _POLL_S and (streams := list(self._streams)):
                    idle = ray.wait(streams, num_returns=len(streams), timeout=0, fetch_local=False)[1]
                    checked = now
                    yield from self._overdue(idle, now)
                self._tick()
        finally:
            if ray.is_initialized():  # or it would start a cluster
                for stream in self._streams:
                    ray.cancel(stream, force=True)
