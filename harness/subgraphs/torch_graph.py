"""Write subgraphs of a module's exported graph as Python source."""

import operator
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import fx

from harness.backends.export import locations
from harness.core import private_api
from harness.core.diagnosis import Part
from harness.core.tensors import trees
from harness.subgraphs import subgraph_files
from harness.subgraphs.subgraph_files import Calls

_CHECKS = re.compile(r"_assert|sym_constrain")  # the names of the run-time checks that torch.export adds to a graph
_TEMPLATE = '''"""The operators that show the fault."""

import operator
from math import inf, nan
from pathlib import Path

import torch{imports}
from torch import device


class Operators(torch.nn.Module):
    def __init__(self, weights):
        super().__init__()
        for name, value in weights.items():
            self.register_buffer(name, value)

{forward}


def build():
    return Operators(torch.load(Path(__file__).with_name("weights.pt"), weights_only=True)).eval()
'''


class _Recorder(fx.Interpreter):
    """Runs a graph and keeps a copy of each node's value, because a later operator may change the value in place."""

    def __init__(self, module: fx.GraphModule) -> None:
        super().__init__(module, garbage_collect_values=False)
        self.values: dict[fx.Node, Any] = {}

    def run_node(self, n: fx.Node) -> Any:
        value = super().run_node(n)
        self.values[n] = value if n.op == "get_attr" else trees.map_tensors(torch.clone, value)
        return value


def _name(node: fx.Node) -> str:
    return str(getattr(node.target, "overloadpacket", None) or getattr(node.target, "__name__", node.target))


class TorchGraph:
    """A module's exported graph with all its intermediate values for each call. Its parts are its operators.

    The submodule at the path `inner` in `module` corresponds to the submodule at `path` in the user's model. `line` is
    the source line that is reported for an operator whose own line is unknown.
    """

    def __init__(
        self, module: torch.nn.Module, calls: Calls, inner: str, path: str, line: str | None, wrappers: list[str]
    ) -> None:
        self._inner = inner
        self._path = path
        self._line = line
        self._wrappers = wrappers
        with torch.no_grad():
            program = torch.export.export(module, tuple(tensor.clone() for tensor in calls[0]))
            traced = program.module(check_guards=False)
            self._calls = []
            for call in calls:
                recorder = _Recorder(traced)
                recorder.run(*(tensor.clone() for tensor in call), enable_io_processing=False)
                self._calls.append(recorder.values)
        nodes = list(traced.graph.nodes)
        if any(node.op == "call_module" or isinstance(self._calls[0][node], torch.nn.Module) for node in nodes):
            raise NotImplementedError("the exported graph contains nested graphs, which cannot be split")
        self._nodes = [node for node in nodes if node.op == "call_function" and not _CHECKS.search(_name(node))]
        self._parts = [node for node in self._nodes if node.target is not operator.getitem]

    def __len__(self) -> int:
        return len(self._parts)

    def _describe(self, node: fx.Node) -> Part:
        values = self._calls[-1]
        schema = private_api.schema_of(node.target)
        names = [] if schema is None else [parameter.name for parameter in schema.arguments]
        by_name = {**dict(zip(names, node.args, strict=False)), **node.kwargs}
        arguments = fx.node.map_arg(by_name, values.__getitem__)
        settings = {name: value for name, value in arguments.items() if value is not None and not trees.tensors(value)}
        scopes = [scope for scope, _ in node.meta.get("nn_module_stack", {}).values()]
        relative_path = locations.within(scopes[-1] if scopes else "", self._inner.split(".") if self._inner else [])
        return Part(
            _name(node),
            subgraph_files.signature(_name(node), settings, trees.tensors(list(arguments.values()))),
            locations.within(".".join(filter(None, [self._path, relative_path])), self._wrappers),
            locations.line_in(node.meta.get("stack_trace")) or self._line,
        )

    def write(self, parts: Sequence[int], folder: Path) -> list[Part]:
        """Write these operators to `folder` as a module with its weights and inputs, and return their descriptions."""
        operators = [self._parts[part] for part in parts]
        # An operator with several outputs needs the getitem nodes that unpack its outputs.
        included = {*operators, *(user for node in operators for user in node.users if user.target is operator.getitem)}
        ordered = [node for node in self._nodes if node in included]
        values = self._calls[-1]
        external = dict.fromkeys(
            source for node in ordered for source in node.all_input_nodes if source not in included
        )
        tensors = [node for node in external if isinstance(values[node], torch.Tensor)]
        inputs = [node for node in tensors if node.op != "get_attr"]
        weights = [node for node in tensors if node.op == "get_attr"]
        graph = fx.Graph()
        copies = {node: values[node] for node in external}
        copies |= {node: graph.placeholder(f"x{index}") for index, node in enumerate(inputs)}
        copies |= {node: graph.get_attr(f"w{index}") for index, node in enumerate(weights)}
        for node in ordered:
            copies[node] = graph.node_copy(node, copies.__getitem__)
        outputs = [node for node in ordered if not node.users or not included.issuperset(node.users)]
        graph.output(tuple(copies[node] for node in outputs if isinstance(values[node], torch.Tensor)))
        # Remove the statements with which the generated code frees its variables.
        code = re.sub(r";  .* = None$", "", graph.python_code("self").src.strip(), flags=re.MULTILINE)
        forward = "\n".join(f"    {line}" for line in code.splitlines() if line.strip())
        imports = "\nimport torchvision" if "ops.torchvision" in code else ""
        (folder / subgraph_files.SOURCE).write_text(
            _TEMPLATE.format(imports=imports, forward=forward), encoding="utf-8"
        )
        torch.save(
            {f"w{index}": values[node].detach() for index, node in enumerate(weights)}, folder / subgraph_files.WEIGHTS
        )
        subgraph_files.save_inputs(folder, [[call[node] for node in inputs] for call in self._calls])
        return [self._describe(node) for node in operators]
