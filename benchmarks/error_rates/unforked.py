"""The command, with every worker started as a new Python."""

import sys

from harness.cli.main import main
from harness.core.protocol import Fork
from harness.runner.processes.launcher import Launcher

if __name__ == "__main__":
    Launcher.server = lambda *_: None
    Launcher.start = lambda self, interpreter, role, log, temporary, mark: self._spawn(
        interpreter, Fork(role=role, temporary=str(temporary), mark=mark), log
    )
    sys.exit(main())
