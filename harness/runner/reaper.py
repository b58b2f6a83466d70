"""A process that outlives the parent by a moment, to clean up even after SIGKILL.

It reads `+PID` and `-PID` for each worker that starts and ends. When the pipe closes, it kills the process groups that
remain and removes the scratch folder, its one argument.
"""

import os
import shutil
import signal
import sys
from contextlib import suppress

if __name__ == "__main__":
    groups: set[int] = set()
    for line in sys.stdin:
        (groups.add if line[0] == "+" else groups.discard)(int(line[1:]))
    for group in groups:
        with suppress(OSError):
            os.killpg(group, signal.SIGKILL)
    shutil.rmtree(sys.argv[1], ignore_errors=True)
