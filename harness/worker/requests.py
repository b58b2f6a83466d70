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
from harness.core.errors import ErrorReport, Stage
from harness.core.protocol import Envelope, Request, Response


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

    answer = _answerer(role, lambda stage: send(Response(stage=stage)), imported_mb)
    send(Response(reply={}))  # Tell the parent that the imports are done.
    for line in channel.makefile(encoding="utf-8"):
        try:
            send(Response(reply=asdict(answer(_parse(line)))))
        except BaseException as error:  # The user's code may call sys.exit.
            traceback.print_exc()
            sys.stderr.flush()
            send(Response(error=ErrorReport.of(error)))
