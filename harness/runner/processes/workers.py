"""Start, call, pause and end worker processes, and turn their deaths into failures."""

import json
import os
import re
import select
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, Self, TypeVar

import psutil

from harness.core import protocol, records
from harness.core.errors import Failure, Stage
from harness.core.protocol import Envelope, Reply, Request, Response, Role
from harness.results.cache import Cache
from harness.runner.host import disks, machine
from harness.runner.processes import scratch
from harness.runner.processes.launcher import START_TIMEOUT_S, Interpreter, Launcher, thread_variables
from harness.runner.processes.scratch import Scratch

Item = TypeVar("Item")
Result = TypeVar("Result")

_POLL_S = 0.1
_QUIET_POLL_S = 1.0
# Of the machine's. Below this it would swap or stall before the kernel steps in, and at 5% Ray kills its tasks.
_LOW_MEMORY = 0.07
# glibc hands large blocks back after every call, and by the luck of its heap's layout small ones too, to fault them in
# again in the next. That can make eager half as slow again.
_ALLOCATOR = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(4 << 30)}
_TIMED = (protocol.TakeTurn, protocol.TakeControlTurn)  # during these, this process does nothing but wait
_MEASURED = (protocol.BuildReference, protocol.Export, protocol.Build, protocol.LoadBackend)  # in `tree_peak_mb`
_VISIBLE_GPUS = "CUDA_VISIBLE_DEVICES"
_LESS = "try a smaller --batch or --size, or free some memory"


def _visible_gpu(index: int) -> str:
    """Workers see that GPU alone. It is counted among those that this process may see, as PyTorch counts."""
    visible = os.environ.get(_VISIBLE_GPUS)
    return str(index) if visible is None else "".join(visible.split(",")[index : index + 1]).strip()


class _Cancelled(BaseException):
    """Ends a thread of `WorkerPool.side_by_side`."""


class WorkerPool(Scratch):
    """Owns a run's workers, which work in `folder`. None outlives the `with` block, or this process."""

    def __init__(
        self,
        threads: int,
        tick: Callable[[], None] = lambda: None,
        cache: Path | None = None,
        folder: Path = Path(),
        gpu_index: int | None = None,
    ) -> None:
        super().__init__()
        self._tick, self._folder, self.threads = tick, folder, threads
        self.disks = [self.scratch, *filter(None, [cache])]
        self.environments = Cache(cache, tick) if cache else None  # it holds those that workers run in
        self.gpu_index = gpu_index
        self.memory_limit_mb: float | None = None
        self.spare: dict[Worker, float] = {}  # idle workers that may be ended for their memory, and how much that is
        self.environment = {
            **_ALLOCATOR,
            **os.environ,
            **thread_variables(threads),
            "MKL_DYNAMIC": "FALSE",  # or torch gets no more threads than there are physical cores
            "ORT_DISABLE_TELEMETRY": "1",  # for FILE.py backends too
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "DISABLE_SAFETENSORS_CONVERSION": "1",  # or transformers asks the hub to convert old weights
            "TOKENIZERS_PARALLELISM": "false",  # or its threads would run beside the runtime's
            "PYTHONFAULTHANDLER": "1",
            "PYTHONHASHSEED": "0",
            "PYTHONUNBUFFERED": "1",
            **({} if gpu_index is None else {_VISIBLE_GPUS: _visible_gpu(gpu_index)}),
        }
        self._workers: set[Worker] = set()
        self._cancelled = False
        self._spare_lock = threading.Lock()
        self.launcher, self._next_launcher = self._new_launcher(), self._new_launcher()

    def __exit__(self, *_: object) -> None:
        try:
            for worker in list(self._workers):
                worker.close()
            self.launcher.close()
            self._next_launcher.close()
            if self.environments:
                self.environments.release()
        finally:
            super().__exit__()

    def _new_launcher(self) -> Launcher:
        return Launcher(self.scratch, self._folder, self.environment, self.tick)

    def tick(self) -> None:
        """Time has passed, and nothing is being timed."""
        if self._cancelled:
            raise _Cancelled
        self._tick()

    def start(self, log: Path, role: Role = "backend", interpreter: Interpreter | None = None) -> "Worker":
        """By default it has the pool's number of threads, and runs in this Python."""
        return Worker(self, log, role, interpreter or Interpreter(self.threads))

    def preload(self, interpreters: Iterable[Interpreter], next_trial: bool = False) -> None:
        """Begin the imports of these fork servers in the background."""
        for interpreter in interpreters:
            (self._next_launcher if next_trial else self.launcher).server(interpreter)

    def wait_until_idle(self) -> None:
        """Until no fork server is importing, so that something can be timed."""
        self.launcher.wait_until_idle()
        self._next_launcher.wait_until_idle()

    def next_trial(self) -> None:
        """Later workers come from other servers, and so have other addresses. All earlier ones must have ended."""
        self.launcher.close()
        self.launcher, self._next_launcher = self._next_launcher, self._new_launcher()

    def side_by_side(self, work: Callable[[Item], Result], items: Sequence[Item], at_once: int) -> list[Result]:
        """`work` waits for workers. If it raises for one item, or the user interrupts, it is stopped for all."""
        if min(at_once, len(items)) < 2:
            return list(map(work, items))
        with ThreadPoolExecutor(at_once) as threads:
            try:
                return list(threads.map(work, items))
            finally:
                self._cancelled = True
                threads.shutdown()
                self._cancelled = False

    def register(self, worker: "Worker", alive: bool) -> None:
        if alive:
            self._workers.add(worker)
        else:
            self._workers.discard(worker)
        self.spare.pop(worker, None)
        self._tell(f"{'+' if alive else '-'}{worker.pid}")

    def make_room(self) -> None:
        """Spare workers only save a start, so they may hold no more than is left."""
        with self._spare_lock:
            while self.spare and sum(self.spare.values()) > machine.available_mb():
                max(self.spare, key=self.spare.__getitem__).close()


class Worker:
    """One process, in a process group of its own with whatever it starts. A failure ends it."""

    def __init__(self, pool: WorkerPool, log: Path, role: Role, interpreter: Interpreter) -> None:
        self._pool, self._log = pool, log
        self._received = b""
        self._ready = self._closed = False
        self.tree_peak_mb = 0.0  # of the worker with its compilers
        temporary = log.with_suffix("")  # compilers keep caches there, and no build may profit from another's
        temporary.mkdir(exist_ok=True)
        self._mark = pool.launcher.new_mark()
        self._process, self._channel = pool.launcher.start(interpreter, role, log, temporary, self._mark)
        self.pid = self._process.pid
        pool.register(self, alive=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _tree(self) -> list[psutil.Process]:
        with suppress(psutil.Error):
            process = psutil.Process(self.pid)
            return [process, *process.children(recursive=True)]
        return []

    def pids(self) -> list[int]:
        return [process.pid for process in self._tree()]

    def _total(self, measure: Callable[[psutil.Process], float]) -> float:
        total = 0.0
        for process in self._tree():
            with suppress(psutil.Error):
                total += measure(process)
        return total

    def cpu_s(self) -> float:
        return self._total(lambda process: sum(process.cpu_times()[:4]))

    def held_mb(self) -> float:
        """What ending it would free, which is not what it shares with its server."""
        return self._total(lambda process: process.memory_full_info().uss) / 1e6

    @property
    def alive(self) -> bool:
        return not self._closed and self._process.poll() is None

    def _signal(self, number: signal.Signals) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, number)

    def pause(self) -> None:
        """Stop it until the next request, so that no idle thread of its runtime spins through another's turn."""
        self._signal(signal.SIGSTOP)

    def close(self) -> None:
        if self._closed:
            return
        self._closed = True
        tree = self._tree()
        self._signal(signal.SIGKILL)
        for process in tree:  # some may have left the group
            with suppress(psutil.Error):
                process.kill()
        self._process.wait()
        scratch.kill_marked(self._mark)
        self._pool.register(self, alive=False)
        self._channel.close()

    def _death(self, stage: Stage) -> Failure:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(5)
        code = self._process.returncode
        if code == -signal.SIGKILL:
            return Failure(
                stage, "out_of_memory", f"The worker was killed (SIGKILL), as when memory runs out; {_LESS}."
            )
        if code is not None and code < 0:
            name = next((known.name for known in signal.Signals if known == -code), f"signal {-code}")
            return Failure(stage, "crash", f"The worker died of {name} ({signal.strsignal(-code)}).")
        return Failure(stage, "crash", f"The worker exited without an answer (status {code}).")

    def _hold_to_limit(self, stage: Stage, resident_mb: float = 0.0) -> None:
        """The kernel keeps the worker's own peak, so one that came between two looks counts too."""
        if (limit_mb := self._pool.memory_limit_mb) is None:
            return
        used_mb = 0.0
        if resident_mb > limit_mb:  # which counts the libraries that its processes share once for each
            used_mb = self._total(lambda one: getattr(info := one.memory_full_info(), "pss", info.rss)) / 1e6
        with suppress(OSError):
            if peak := re.search(r"VmHWM:\s+(\d+) kB", Path(f"/proc/{self.pid}/status").read_text()):
                used_mb = max(used_mb, int(peak[1]) * 1024 / 1e6)
        if used_mb > limit_mb:
            reason = f"The worker took {used_mb:,.0f} MB, and --memory-limit is {limit_mb:,.0f} MB; raise that, or try "
            raise Failure(stage, "out_of_memory", reason + "a smaller --batch or --size.")

    def _watch_memory(self, stage: Stage, measure: bool) -> None:
        self._pool.make_room()
        system = psutil.virtual_memory()
        scarce = system.available < _LOW_MEMORY * system.total
        if measure or scarce or self._pool.memory_limit_mb:
            resident = self._total(lambda process: process.memory_info().rss)
            self.tree_peak_mb = max(self.tree_peak_mb, resident / 1e6)
            self._hold_to_limit(stage, resident / 1e6)
            if scarce and resident > system.total / 4:
                reason = f"The worker had taken {resident / 1e9:.1f} GB when memory ran out, and was stopped; {_LESS}."
                raise Failure(stage, "out_of_memory", reason)

    def _receive(self) -> bytes:
        with suppress(ConnectionResetError):  # it died with a request unread
            return self._channel.recv(1 << 16)
        return b""

    def _await(self, stage: Stage, timeout_s: float, quiet: bool, measure: bool) -> dict[str, Any]:
        deadline, next_look = time.monotonic() + timeout_s, 0.0
        while True:
            if not quiet and time.monotonic() >= next_look:
                next_look = time.monotonic() + _POLL_S
                self._watch_memory(stage, measure)
                self._pool.tick()
            if b"\n" in self._received:
                line, _, self._received = self._received.partition(b"\n")
                response = records.parse(Response, json.loads(line))
                if response.error:
                    raise response.error.at(stage)
                if response.stage is None:
                    self._hold_to_limit(stage)
                    return response.reply or {}
                stage, deadline = response.stage, time.monotonic() + timeout_s
            elif select.select([self._channel], [], [], _QUIET_POLL_S if quiet else _POLL_S)[0]:
                if not (data := self._receive()):
                    raise self._death(stage)
                self._received += data
            elif self._process.poll() is not None:  # something that it forked still holds the socket
                raise self._death(stage)
            elif time.monotonic() > deadline:
                raise Failure(stage, "timeout", f"It did not finish within {timeout_s:g} s; --timeout sets the limit.")

    def call(self, request: Request[Reply], timeout_s: float) -> Reply:
        """Raises `Failure`, unless a full disk is behind that. Each stage that the worker enters has `timeout_s`."""
        self._pool.spare.pop(self, None)
        try:
            self._signal(signal.SIGCONT)
            if not self._ready:
                self._await(request.stage, START_TIMEOUT_S, quiet=False, measure=False)
                self._ready = True
            with suppress(ConnectionError):  # the wait below finds out how it died
                self._channel.sendall(records.dumps(Envelope(type(request).__name__, vars(request))).encode() + b"\n")
            reply = self._await(request.stage, timeout_s, isinstance(request, _TIMED), isinstance(request, _MEASURED))
        except Failure as failure:
            self.close()
            disks.require_room(self._pool.disks, failure)
            failure.log = self._log
            raise
        return records.parse(protocol.reply_type(type(request)), reply)
