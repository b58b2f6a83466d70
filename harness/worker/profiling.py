"""Profile a runnable: the steps of one typical call, each with the user's module that it came from."""

import re
import statistics
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from harness.core.backend import Profiled, ProfileStep
from harness.subgraphs import locations

_CALLS = (3, 15)
_SECONDS = 2.0
_ADDED = (r"^fused |(_nchwc|_token_\d+|_kernel_time)$", r"/\w*/?$")  # what runtimes add to the name of a node


def _typical(calls: list[list[ProfileStep]]) -> list[ProfileStep]:
    """Each step with its median time, over the calls that have as many steps as the last."""
    alike = [steps for steps in calls if len(steps) == len(calls[-1])]
    return [replace(same[0], ms=statistics.median(step.ms for step in same)) for same in zip(*alike, strict=True)]


def _stems(name: str) -> Iterator[str]:
    """The name, and what is left of it as each addition of a runtime is removed."""
    yield name
    shorter = (re.sub(added, "", name, count=1) for added in _ADDED)
    if stem := next((one for one in shorter if one != name), None):
        yield from _stems(stem)


def _modules(file: Path, wrappers: list[str]) -> dict[str, str | None]:
    """The module of each node of an ONNX file, by the name of the node and by those of its outputs."""
    import onnx

    graph = onnx.load(file, load_external_data=False).graph
    found: dict[str, str | None] = {}
    for node, (module, _) in zip(graph.node, locations.onnx_origins(graph, wrappers), strict=True):
        found |= dict.fromkeys([node.name, *node.output], module)
    return found


def _producers(file: Path) -> dict[str, str]:
    """The last convolution or product before each node, since a fused one is named after what was fused into it."""
    import onnx

    found: dict[str, str] = {}
    for node in onnx.load(file, load_external_data=False).graph.node:
        if node.op_type in ("Conv", "ConvTranspose", "Gemm", "MatMul"):
            found |= dict.fromkeys(node.output, node.name)
        elif before := [found[name] for name in node.input if name in found]:
            found |= dict.fromkeys([node.name, *node.output], max(before, key=list(found.values()).index))
    return found


def profile(runnable: Profiled, call_s: float, file: Path | None, wrappers: list[str]) -> list[ProfileStep]:
    """`file` is the ONNX file that the backend read, if any. `wrappers` is the path in it to the user's model."""
    count = min(max(int(_SECONDS / call_s), _CALLS[0]), _CALLS[1])
    steps = _typical(runnable.profile(count, time.perf_counter))
    if file is None:
        return [replace(one, module=locations.within(one.module, wrappers)) if one.module else one for one in steps]
    modules, producers = _modules(file, wrappers), _producers(file)

    def module_of(step: ProfileStep) -> str | None:
        name = next((stem for one in step.names for stem in _stems(one) if stem in modules), "")
        return modules.get(producers.get(name, name) if re.search("Conv|Gemm|MatMul", step.operator) else name)

    return [replace(step, module=module_of(step)) for step in steps]
