"""The clock for every time that a worker reports."""

import time


class Clock:
    """Holds the system's clock functions from before any backend or model was imported.

    Such code may replace `time.perf_counter_ns`, and a library that freezes time also replaces every module-level
    reference to it. Neither affects the attributes of this class.
    """

    ns = time.perf_counter_ns
    seconds = time.perf_counter
