"""A third party's backends that read ONNX, with the optional methods for int8, generation, `save` and `explain`."""

import json
from pathlib import Path

import harness
from bolt_backends import runtime
from harness.core.backend import Chained, Deployment, Reproduction  # The manual sends its reader to this file.

HERE = Path(__file__).parent


class Session(harness.Runnable):
    def __init__(self, model, settings, builder):
        self.model, self.settings, self.builder = model, settings, builder

    def bind(self, inputs, kwargs):
        assert not kwargs
        self.arrays = [tensor.numpy() for tensor in inputs]

    def __call__(self):
        self.result = self.model(self.arrays)

    def outputs(self):
        return self.result

    def effective(self):
        return {"threads": self.settings.threads}

    def note(self):
        return f"Built by {self.builder} with chained={self.settings.chained}."


class Bolt(harness.Backend):
    reads = "onnx"
    times_kernels = False
    takes_torchscript = True
    libraries = ("onnx",)
    lacks = None
    runnable = Session

    def version(self):
        return "2.0"

    def packages(self, device):
        return ["onnxruntime"]

    def declines(self, device, precision, dynamic):
        return None if precision in ("fp32", "int8") else f"Bolt has no {precision}."

    def at_int8(self):
        return Integers()

    def build(self, source, settings, folder):
        import onnx

        onnx.save(onnx.load(source), folder / "built.onnx")

    def load(self, source, settings, folder):
        model = runtime.start(folder / "built.onnx", settings.threads, self.lacks)
        return self.runnable(model, settings, type(self).__name__)

    def deployment(self, device):
        return Deployment(runtime=HERE / "runtime.py", packages=["onnx"])

    def finish_saving(self, folder, settings, inputs, outputs):
        (folder / "bolt.json").write_text(json.dumps([settings.threads, list(inputs), list(outputs)]))

    def reproduction(self, device):
        files = {"backend.py": HERE / "runtime.py"}
        return Reproduction(template=HERE / "bolt.py.jinja", variables={"lacks": self.lacks}, files=files)


class Integers(Bolt):
    dynamic_int8 = True

    def at_int8(self):
        return self

    def build(self, source, settings, folder):
        import onnx

        operators = {node.op_type for node in onnx.load(source).graph.node}
        assert "DynamicQuantizeLinear" in operators or "Conv" in operators
        super().build(source, settings, folder)


class NoRelu(Bolt):
    lacks = "Relu"


class KeepsTheCache(Session, Chained):
    def __call__(self):
        raise AssertionError("a runnable that is Chained is called through advance")

    def advance(self, inputs, state):
        first, *others = self.model([*inputs, *state])
        return first, others


class Chaining(Bolt):
    runnable = KeepsTheCache
