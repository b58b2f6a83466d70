"""A worker's main loop: it answers each request that comes over its socket."""

import json
import socket
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from harness.core import records
from harness.core.clock import Clock
from harness.core.errors import ErrorReport, Stage
from harness.core.protocol import Envelope, Request, Response

_REPORT_EVERY_S = 0.05


class _StageReporter:
    """Tells the parent that a stage has begun, which also restarts its time-out.

    Each of thousands of short calls may begin the same stage, so a stage is reported again only after a moment.
    """

    def __init__(self, send: Callable[[Response], None]) -> None:
        self._send = send
        self._stage: Stage | None = None
        self._reported_at = 0.0

    def forget(self) -> None:
        """Begin a request, for which the parent knows of no stage yet."""
        self._stage = None

    def enter(self, stage: Stage) -> None:
        if stage != self._stage or Clock.seconds() - self._reported_at > _REPORT_EVERY_S:
            self._stage = stage
            self._reported_at = Clock.seconds()
            self._send(Response(stage=stage))


def _answerer(role: str, enter: Callable[[Stage], None], imported_mb: float) -> Callable[[Request[Any]], Any]:
    """Return the function that answers the requests of a worker with this role."""
    if role == "control":  # Each role imports only what it needs, because the control worker must not load torch.
        from harness.worker.control_workload import ControlWorkload

        return ControlWorkload().answer
    if role == "extractor":
        from harness.subgraphs.extractor import Extractor

        return Extractor().answer
    if role == "subgraph-runner":
        from harness.subgraphs.subgraph_runner import SubgraphRunner

        return SubgraphRunner(enter).answer
    from harness.worker.service import Service

    return Service(enter, imported_mb).answer


def _parse(line: str) -> Request[Any]:
    envelope = Envelope(**json.loads(line))
    request_types = {request_type.__name__: request_type for request_type in Request.__subclasses__()}
    return records.parse(request_types[envelope.request_type], envelope.fields)


def answer_all(channel: socket.socket, role: str, imported_mb: float) -> None:
    """Answer each request that arrives on the socket, until the parent closes it.

    `imported_mb` is the memory of the libraries, other than torch, that a fork server imported for this worker.
    """
    with suppress(OSError):  # When memory runs out, Linux should kill a worker before any other process.
        Path("/proc/self/oom_score_adj").write_text("1000")

    def send(response: Response) -> None:
        channel.sendall(records.dumps(response).encode() + b"\n")

    reporter = _StageReporter(send)
    answer = _answerer(role, reporter.enter, imported_mb)
    send(Response(reply={}))  # Tell the parent that the imports are done.
    for line in channel.makefile(encoding="utf-8"):
        reporter.forget()
        try:
            send(Response(reply=asdict(answer(_parse(line)))))
        except BaseException as error:  # The user's code may call sys.exit.
            traceback.print_exc()
            sys.stderr.flush()
            send(Response(error=ErrorReport.of(error)))
