"""Start a worker or a fork server. The only argument is its role, and standard input is a socket to the parent."""

import gc
import os
import socket
import sys

from harness.worker import fork_server, requests


def main() -> None:
    channel = socket.socket(fileno=os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # A model or a compiler that reads stdin must not consume requests.
    role = sys.argv[1]
    imported_mb = 0.0
    if role != "control":
        # Importing torch and tracing a model make millions of long-lived objects, which the garbage collector would
        # keep scanning at its default threshold.
        gc.set_threshold(200_000)
    if role == "server":
        channel, role, imported_mb = fork_server.serve(channel)
    requests.answer_all(channel, role, imported_mb)


if __name__ == "__main__":
    main()
