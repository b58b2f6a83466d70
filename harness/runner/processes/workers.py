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
# Memory is scarce when less than this fraction of total RAM is available. Below that, the machine would swap or stall
# before the kernel kills a process, and at 5% Ray kills its tasks.
_LOW_MEMORY = 0.07
# These settings make glibc keep freed memory. By default it returns large blocks to the kernel after every call, and
# small blocks too if the heap's layout allows. The page faults in the next call can make eager take 50% longer.
_ALLOCATOR = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(4 << 30)}
# During these requests the parent only waits, so that it does not disturb the timing.
_TIMED = (protocol.TakeTurn, protocol.TakeControlTurn)
# During these requests the parent samples the worker's memory for `Worker.tree_peak_mb`.
_MEASURED = (protocol.BuildReference, protocol.Export, protocol.Build, protocol.LoadBackend)
_VISIBLE_GPUS = "CUDA_VISIBLE_DEVICES"
_MEMORY_ADVICE = "try a smaller --batch or --size, or free some memory"


def _visible_gpu(index: int) -> str:
    """Return the value of CUDA_VISIBLE_DEVICES that shows a worker only the GPU with this index.

    As in PyTorch, the index counts only the GPUs that are visible to this process.
    """
    visible = os.environ.get(_VISIBLE_GPUS)
    return str(index) if visible is None else "".join(visible.split(",")[index : index + 1]).strip()


class _Cancelled(BaseException):
    """Raised in a thread of `WorkerPool.side_by_side` to stop that thread's work."""


class WorkerPool(Scratch):
    """The owner of a run's workers. No worker outlives the `with` block or this process.

    `folder` is the workers' working directory. `tick` is called regularly while the pool waits for untimed work.
    """

    def __init__(
        self,
        threads: int,
        tick: Callable[[], None] = lambda: None,
        cache: Path | None = None,
        folder: Path = Path(),
        gpu_index: int | None = None,
    ) -> None:
        super().__init__()
        self._tick = tick
        self.threads = threads
        self.disks = [self.scratch, *filter(None, [cache])]  # the folders to check for space when a worker fails
        self.environments = Cache(cache, tick) if cache else None  # the cache of NAME==VERSION environments
        self.gpu_index = gpu_index
        self.memory_limit_mb: float | None = None
        self.spare: dict[Worker, float] = {}  # idle workers that `make_room` may end, with the megabytes of each
        self.environment = {
            **_ALLOCATOR,
            **os.environ,
            **thread_variables(threads),
            "MKL_DYNAMIC": "FALSE",  # Otherwise torch gets no more threads than there are physical cores.
            "ORT_DISABLE_TELEMETRY": "1",  # Setting this here also covers FILE.py backends.
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "DISABLE_SAFETENSORS_CONVERSION": "1",  # Otherwise transformers asks the hub to convert old weights.
            "TOKENIZERS_PARALLELISM": "false",  # Otherwise the tokenizer's threads compete with the runtime's.
            "PYTHONFAULTHANDLER": "1",
            "PYTHONHASHSEED": "0",
            "PYTHONUNBUFFERED": "1",
            **({} if gpu_index is None else {_VISIBLE_GPUS: _visible_gpu(gpu_index)}),
        }
        self._workers: set[Worker] = set()
        self._cancelled = False
        self._spare_lock = threading.Lock()
        self.launcher = Launcher(self.scratch, folder, self.environment, self.tick)

    def __exit__(self, *_: object) -> None:
        try:
            for worker in list(self._workers):
                worker.close()
            self.launcher.close()
            if self.environments:
                self.environments.release()
        finally:
            super().__exit__()

    def tick(self) -> None:
        """Call the `tick` callback, or stop this thread if its work was cancelled. Never call this during timing."""
        if self._cancelled:
            raise _Cancelled
        self._tick()

    def start(self, log: Path, role: Role = "backend", interpreter: Interpreter | None = None) -> "Worker":
        """Start a worker that writes to `log`. By default it has the pool's number of threads and uses this Python."""
        return Worker(self, log, role, interpreter or Interpreter(self.threads))

    def preload(self, interpreters: Iterable[Interpreter]) -> None:
        """Start the fork servers for these interpreters, so that they do their imports in the background."""
        for interpreter in interpreters:
            self.launcher.server(interpreter)

    def wait_until_idle(self) -> None:
        """Wait until no fork server is importing, because imports would disturb the timing."""
        self.launcher.wait_until_idle()

    def side_by_side(self, work: Callable[[Item], Result], items: Sequence[Item], at_once: int) -> list[Result]:
        """Call `work` on each item, in up to `at_once` threads, and return the results in the order of the items.

        If a call raises or the user interrupts, the calls still running are stopped when they next wait for a worker.
        """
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
        """Record that a worker has started or ended, and tell the reaper."""
        if alive:
            self._workers.add(worker)
        else:
            self._workers.discard(worker)
        self.spare.pop(worker, None)
        self._tell(f"{'+' if alive else '-'}{worker.pid}")

    def make_room(self) -> None:
        """End spare workers, largest first, until they hold no more memory than is still available.

        Keeping a spare worker only saves the time to start it again, which is not worth running out of memory for.
        """
        with self._spare_lock:
            while self.spare and sum(self.spare.values()) > machine.available_mb():
                max(self.spare, key=self.spare.__getitem__).close()


class Worker:
    """The parent's handle on a worker process. Any failed request ends the worker.

    The worker leads its own process group, so the compilers that it starts are paused and killed with it.
    """

    def __init__(self, pool: WorkerPool, log: Path, role: Role, interpreter: Interpreter) -> None:
        self._pool = pool
        self._log = log
        self._received = b""
        self._ready = self._closed = False
        self.tree_peak_mb = 0.0  # the peak resident memory of the worker and its descendants together
        # Compilers keep caches in the temporary folder. A separate folder stops a build from reusing another's work.
        temporary = log.with_suffix("")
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
        """Return the worker's process and all its descendants, or an empty list if the worker is gone."""
        with suppress(psutil.Error):
            process = psutil.Process(self.pid)
            return [process, *process.children(recursive=True)]
        return []

    def pids(self) -> list[int]:
        return [process.pid for process in self._tree()]

    def _total(self, measure: Callable[[psutil.Process], float]) -> float:
        """Return the sum of `measure` over the worker and its descendants."""
        total = 0.0
        for process in self._tree():
            with suppress(psutil.Error):
                total += measure(process)
        return total

    def cpu_s(self) -> float:
        return self._total(lambda process: sum(process.cpu_times()[:4]))

    def held_mb(self) -> float:
        """Return the memory that ending the worker would free. Pages shared with the fork server do not count."""
        return self._total(lambda process: process.memory_full_info().uss) / 1e6

    @property
    def alive(self) -> bool:
        return not self._closed and self._process.poll() is None

    def _signal(self, number: signal.Signals) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, number)

    def pause(self) -> None:
        """Suspend the worker until its next request, so that its idle threads cannot spin in another case's turn."""
        self._signal(signal.SIGSTOP)

    def close(self) -> None:
        """Kill the worker and every process that it started."""
        if self._closed:
            return
        self._closed = True
        tree = self._tree()
        self._signal(signal.SIGKILL)
        for process in tree:  # A descendant may have left the process group.
            with suppress(psutil.Error):
                process.kill()
        self._process.wait()
        scratch.kill_marked(self._mark)
        self._pool.register(self, alive=False)
        self._channel.close()

    def _death(self, stage: Stage) -> Failure:
        """Return the failure that describes how the worker died.

        harness/causes/catalogue/process.toml matches phrases of this class's failure messages, so that `explain --log`
        recognises them in a log. Update that file if you reword such a phrase.
        """
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(5)
        code = self._process.returncode
        if code == -signal.SIGKILL:
            reason = f"The worker was killed (SIGKILL), as happens when memory runs out; {_MEMORY_ADVICE}."
            return Failure(stage, "out_of_memory", reason)
        if code is not None and code < 0:
            name = next((member.name for member in signal.Signals if member == -code), f"signal {-code}")
            return Failure(stage, "crash", f"The worker died of {name} ({signal.strsignal(-code)}).")
        return Failure(stage, "crash", f"The worker exited without an answer (status {code}).")

    def _enforce_memory_limit(self, stage: Stage, resident_mb: float = 0.0) -> None:
        """Raise `Failure` if the worker has exceeded --memory-limit.

        `resident_mb` is the summed resident memory of the worker and its descendants. The kernel's record of the
        worker's own peak is checked too, which catches a spike between two polls.
        """
        if (limit_mb := self._pool.memory_limit_mb) is None:
            return
        used_mb = 0.0
        if resident_mb > limit_mb:  # That sum counts shared pages once for each process, so measure again with PSS.
            used_mb = self._total(lambda process: getattr(info := process.memory_full_info(), "pss", info.rss)) / 1e6
        with suppress(OSError):
            if peak := re.search(r"VmHWM:\s+(\d+) kB", Path(f"/proc/{self.pid}/status").read_text()):
                used_mb = max(used_mb, int(peak[1]) * 1024 / 1e6)
        if used_mb > limit_mb:
            reason = (
                f"The worker took {used_mb:,.0f} MB, and --memory-limit is {limit_mb:,.0f} MB; raise the limit, or try "
                "a smaller --batch or --size."
            )
            raise Failure(stage, "out_of_memory", reason)

    def _watch_memory(self, stage: Stage, measure: bool) -> None:
        """Raise `Failure` if the worker exceeds --memory-limit, or holds a quarter of the RAM when memory is scarce.

        This also ends spare workers if necessary. With `measure`, it always updates `tree_peak_mb`.
        """
        self._pool.make_room()
        system = psutil.virtual_memory()
        scarce = system.available < _LOW_MEMORY * system.total
        if measure or scarce or self._pool.memory_limit_mb:
            resident = self._total(lambda process: process.memory_info().rss)
            self.tree_peak_mb = max(self.tree_peak_mb, resident / 1e6)
            self._enforce_memory_limit(stage, resident / 1e6)
            if scarce and resident > system.total / 4:
                reason = (
                    f"The worker had taken {resident / 1e9:.1f} GB when memory ran out, and was stopped; "
                    f"{_MEMORY_ADVICE}."
                )
                raise Failure(stage, "out_of_memory", reason)

    def _receive(self) -> bytes:
        with suppress(ConnectionResetError):  # The worker died before it read a request.
            return self._channel.recv(1 << 16)
        return b""

    def _await(self, stage: Stage, timeout_s: float, quiet: bool, measure: bool) -> dict[str, Any]:
        """Wait for the worker's reply and return it. Raise `Failure` if the worker fails, dies or times out.

        The time-out restarts whenever the worker reports a new stage. With `quiet`, the parent neither watches memory
        nor calls `tick` while it waits.
        """
        deadline = time.monotonic() + timeout_s
        next_poll = 0.0
        while True:
            if not quiet and time.monotonic() >= next_poll:
                next_poll = time.monotonic() + _POLL_S
                self._watch_memory(stage, measure)
                self._pool.tick()
            if b"\n" in self._received:
                line, _, self._received = self._received.partition(b"\n")
                response = records.parse(Response, json.loads(line))
                if response.error:
                    raise response.error.at(stage)
                if response.stage is None:
                    self._enforce_memory_limit(stage)
                    return response.reply or {}
                stage = response.stage
                deadline = time.monotonic() + timeout_s
            elif select.select([self._channel], [], [], _QUIET_POLL_S if quiet else _POLL_S)[0]:
                if not (data := self._receive()):
                    raise self._death(stage)
                self._received += data
            elif self._process.poll() is not None:  # The worker is dead, but one of its children keeps the socket open.
                raise self._death(stage)
            elif time.monotonic() > deadline:
                reason = f"The worker did not finish within {timeout_s:g} s; --timeout sets the limit."
                raise Failure(stage, "timeout", reason)

    def call(self, request: Request[Reply], timeout_s: float) -> Reply:
        """Send a request, and return the worker's reply. Each stage of the request may take `timeout_s` seconds.

        If the request fails, end the worker and raise `Failure`, or `OSError` if a full or read-only disk is the cause.
        """
        self._pool.spare.pop(self, None)
        try:
            self._signal(signal.SIGCONT)
            if not self._ready:
                self._await(request.stage, START_TIMEOUT_S, quiet=False, measure=False)
                self._ready = True
            with suppress(ConnectionError):  # If the worker has died, `_await` reports how.
                self._channel.sendall(records.dumps(Envelope(type(request).__name__, vars(request))).encode() + b"\n")
            reply = self._await(request.stage, timeout_s, isinstance(request, _TIMED), isinstance(request, _MEASURED))
        except Failure as failure:
            self.close()
            disks.require_room(self._pool.disks, failure)
            failure.log = self._log
            raise
        return records.parse(protocol.reply_type(type(request)), reply)
