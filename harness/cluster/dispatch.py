"""Submit tasks to Ray and pass on their messages. Ray picks the nodes; this module adds time limits and a retry."""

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

SILENCE_S = 60.0  # A node that sends nothing for this long counts as frozen.
# The time limit for an answer from the cluster's head. It must be under 60 s, after which Ray ends this process.
_HEAD_TIMEOUT_S = 30.0
_HEARTBEAT_S = 5.0
_POLL_S = 1.0
# Ray gives every node one unit of any resource with this prefix, so two tasks that each ask for a unit never share a
# node. Ray Serve spreads its replicas in the same way.
_NODE_RESOURCE = f"{private_api.require('ray._raylet:IMPLICIT_RESOURCE_PREFIX')}torchderby"


class Node(NamedTuple):
    id: str
    cpus: float
    gpus: float

    def __str__(self) -> str:
        return f"node {self.id[:8]}"


@dataclass(eq=False)
class Task:
    """A call of `work(send, node, *arguments())` on any of `nodes`. `work` passes its messages to `send`.

    A task that runs `alone` waits until it has a node to itself. If that node is lost, the task is tried once more on
    another node.
    """

    work: Callable[..., None]
    arguments: Callable[[], tuple[Any, ...]]
    nodes: Sequence[Node]
    alone: bool = True
    gpu: bool = False  # whether the task needs to see a GPU
    losses: list["Loss"] = field(default_factory=list)
    node: Node | None = None  # the node of the current attempt, once it has begun
    last_message: float = 0.0  # the `time.monotonic` of the last message, or of the submission


class Began(NamedTuple):
    """The message that a task has started on `node`."""

    node: Node


class Loss(NamedTuple):
    """A failed attempt at a task. `node` is None if no node had begun the task."""

    node: Node | None
    why: str

    def __str__(self) -> str:
        return f"{self.node}: {self.why}" if self.node else self.why


class Lost(NamedTuple):
    """The message that an attempt at a task failed. `again` says whether the task was submitted again."""

    why: str
    again: bool


class Finished(NamedTuple):
    """The message that a task has ended without an error."""


def alive() -> list[Node]:
    """Return the live nodes that can take work. A head that only manages the cluster has no CPUs, and is left out."""
    answers: queue.SimpleQueue[Any] = queue.SimpleQueue()
    threading.Thread(target=lambda: answers.put(ray.nodes()), daemon=True).start()
    try:
        listed = answers.get(timeout=_HEAD_TIMEOUT_S)
    except queue.Empty:
        raise HarnessError(
            f"the cluster's head has not answered for {_HEAD_TIMEOUT_S:g} s; start the cluster again"
        ) from None
    live = [(node["NodeID"], node["Resources"]) for node in listed if node["Alive"]]
    return [
        Node(node_id, resources["CPU"], resources.get("GPU", 0))
        for node_id, resources in live
        if resources.get("CPU", 0) >= 1
    ]


def _run_on_node(work: Callable[..., None], nodes: Sequence[Node], arguments: tuple[Any, ...]) -> Iterator[Any]:
    """Run `work` on a Ray node, and yield its messages. None is a heartbeat, sent when `work` has been silent."""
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
    """Return a short description of why Ray reports a task as failed."""
    if isinstance(error, exceptions.RayTaskError):
        return one_line(error.cause)
    if isinstance(error, exceptions.NodeDiedError | exceptions.WorkerCrashedError):
        return "it died"
    return one_line(error)


class Dispatch:
    """Runs tasks on the cluster. Iterating submits the tasks, and yields pairs of a task and a message.

    An attempt at a task gives `Began`, then the messages that the task sends, and then `Finished` or `Lost`.
    """

    def __init__(
        self, tasks: Sequence[Task], tick: Callable[[], None] = lambda: None, silence_s: float = SILENCE_S
    ) -> None:
        self._tasks = tasks
        self._tick = tick
        self._silence_s = silence_s
        self._remote = ray.remote(max_retries=0)(_run_on_node)
        self._streams: dict[Any, Task] = {}  # the unfinished tasks, by Ray's generator of each task's messages
        self._frozen: set[Node] = set()

    def _submit(self, task: Task) -> None:
        cpus, gpus = 0, 0.01  # Ray may hide the GPU from a task that asks for no share of it.
        if task.alone:
            cpus, gpus = int(min(node.cpus for node in task.nodes)), 1
        placed = self._remote.options(
            label_selector={"ray.io/node-id": f"in({','.join(node.id for node in task.nodes)})"},
            resources={_NODE_RESOURCE: 1} if task.alone else {},
            num_cpus=cpus,
            num_gpus=gpus if task.gpu else 0,
        )
        task.node = None
        task.last_message = time.monotonic()
        self._streams[placed.remote(task.work, task.nodes, task.arguments())] = task

    def _lose(self, stream: Any, why: str) -> tuple[Task, Lost]:
        """Cancel the current attempt at a task, and submit the task to the other nodes if it may be retried."""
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
        """Take the next item from a stream that is ready, and yield the resulting message unless it is a heartbeat."""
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

    def _overdue(self, idle: Sequence[Any], now: float) -> Iterator[tuple[Task, Lost]]:
        """Give up on the idle tasks whose node has died or is silent, or that have no node left to run on.

        Ray itself takes minutes to give up on a frozen node, and never gives up on a task that no node can run.
        """
        usable = set(alive())
        for stream in idle:
            task = self._streams[stream]
            if task.node and task.node not in usable:
                yield self._lose(stream, "it died")
            elif (task.node or not task.alone) and now - task.last_message > self._silence_s:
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
            if ray.is_initialized():  # Otherwise `ray.cancel` would start a new cluster.
                for stream in self._streams:
                    ray.cancel(stream, force=True)
