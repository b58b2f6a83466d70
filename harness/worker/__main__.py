"""A worker, or a fork server. Its one argument is its role, and its standard input is a socket to the parent."""

import gc
import os
import socket
import sys

from harness.worker import fork_server, requests


def main() -> None:
    channel = socket.socket(fileno=os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # a model or a compiler may read it
    role, imported_mb = sys.argv[1], 0.0
    if role != "control":
        # Importing torch and tracing a model make millions of long-lived objects, which the collector would keep
        # scanning.
        gc.set_threshold(200_000)
    if role == "server":
        channel, role, imported_mb = fork_server.serve(channel)
    requests.answer_all(channel, role, imported_mb)


if __name__ == "__main__":
    main()
