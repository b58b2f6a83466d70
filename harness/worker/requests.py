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
    if role == "control":  # which must not load torch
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
    kinds = {kind.__name__: kind for kind in Request.__subclasses__()}
    return records.parse(kinds[envelope.request_type], envelope.fields)


def answer_all(channel: socket.socket, role: str, imported_mb: float) -> None:
    """`imported_mb` is the memory of the libraries, other than torch, that a fork server imported for this worker."""
    with suppress(OSError):  # when memory runs out, Linux should kill a worker and nothing else
        Path("/proc/self/oom_score_adj").write_text("1000")

    def send(response: Response) -> None:
        channel.sendall(records.dumps(response).encode() + b"\n")

    answer = _answerer(role, lambda stage: send(Response(stage=stage)), imported_mb)
    send(Response(reply={}))  # its imports are done
    for line in channel.makefile(encoding="utf-8"):
        try:
            send(Response(reply=asdict(answer(_parse(line)))))
        except BaseException as error:  # user code may call sys.exit
            traceback.print_exc()
            sys.stderr.flush()
            send(Response(error=ErrorReport.of(error)))
