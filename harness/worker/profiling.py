"""Profile a runnable, and attribute each step of a typical call to the module of the user's model that it came from."""

import re
import statistics
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from harness.backends.export import locations
from harness.core.backend import Profiled, ProfileStep
from harness.core.clock import Clock

_MIN_CALLS = 3
_MAX_CALLS = 15
_TARGET_S = 2.0  # how long to profile for, within those limits on the number of calls
# The prefixes and suffixes that runtimes add to the name of an ONNX node.
_AFFIXES = (r"^fused |(_nchwc|_token_\d+|_kernel_time)$", r"/\w*/?$")


def _typical(calls: list[list[ProfileStep]]) -> list[ProfileStep]:
    """Return each step with its median time, over the calls that have as many steps as the last call."""
    comparable = [steps for steps in calls if len(steps) == len(calls[-1])]
    return [
        replace(repeats[0], ms=statistics.median(step.ms for step in repeats))
        for repeats in zip(*comparable, strict=True)
    ]


def _stems(name: str) -> Iterator[str]:
    """Yield the name, and then each shorter name that remains as a runtime's affixes are removed in turn."""
    yield name
    shorter = (re.sub(affix, "", name, count=1) for affix in _AFFIXES)
    if stem := next((candidate for candidate in shorter if candidate != name), None):
        yield from _stems(stem)


def _modules(file: Path, wrappers: list[str]) -> dict[str, str | None]:
    """Map the name of each node in an ONNX file, and the names of its outputs, to the module that it came from."""
    import onnx

    graph = onnx.load(file, load_external_data=False).graph
    modules: dict[str, str | None] = {}
    for node, (module, _) in zip(graph.node, locations.onnx_locations(graph, wrappers), strict=True):
        modules |= dict.fromkeys([node.name, *node.output], module)
    return modules


def _producers(file: Path) -> dict[str, str]:
    """Map the names of nodes and outputs to the last convolution or matrix product that leads to them.

    A runtime names a fused convolution after a later node that was fused into it, and this map leads back from that
    name.
    """
    import onnx

    producers: dict[str, str] = {}
    for node in onnx.load(file, load_external_data=False).graph.node:
        if node.op_type in ("Conv", "ConvTranspose", "Gemm", "MatMul"):
            producers |= dict.fromkeys(node.output, node.name)
        elif upstream := [producers[name] for name in node.input if name in producers]:
            producers |= dict.fromkeys([node.name, *node.output], max(upstream, key=list(producers.values()).index))
    return producers


def profile(runnable: Profiled, call_s: float, file: Path | None, wrappers: list[str]) -> list[ProfileStep]:
    """Return the steps of a typical call, each with its median time and its module.

    `call_s` is the rough duration of a call. `file` is the ONNX file that the backend read, if any. `wrappers` is the
    path of attributes from our wrapper modules to the user's model.
    """
    count = min(max(int(_TARGET_S / call_s), _MIN_CALLS), _MAX_CALLS)
    steps = _typical(runnable.profile(count, Clock.seconds))
    if file is None:
        return [
            replace(step, module=locations.within(step.module, wrappers)) if step.module else step for step in steps
        ]
    modules = _modules(file, wrappers)
    producers = _producers(file)

    def module_of(step: ProfileStep) -> str | None:
        name = next((stem for node_name in step.names for stem in _stems(node_name) if stem in modules), "")
        return modules.get(producers.get(name, name) if re.search("Conv|Gemm|MatMul", step.operator) else name)

    return [replace(step, module=module_of(step)) for step in steps]
