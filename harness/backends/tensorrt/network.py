"""Parse an ONNX file with TensorRT, and build an engine from it.

Reproductions get a copy of this file, so it must not import torchderby.

TensorRT reports most failures by a return value and a line in its log, so each return value is checked.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

Rows = Sequence[Sequence[int]]


def _span(rows: Rows) -> tuple[tuple[int, ...], ...]:
    """Return the minimum, optimum and maximum for a profile: the elementwise extremes, with the first row between."""
    columns = list(zip(*rows, strict=True))
    return tuple(map(min, columns)), tuple(rows[0]), tuple(map(max, columns))


class Network:
    """An ONNX file that TensorRT has parsed. The file's inputs must be named input_0, input_1 and so on.

    `trt` is the module of TensorRT, or of TensorRT-RTX, which has the same interface and needs no GPU. `logger` comes
    from `create_logger` in the runtime file.
    """

    def __init__(self, trt: Any, logger: Any, model: Path) -> None:
        self._trt = trt
        self._logger = logger
        self._builder = trt.Builder(logger)
        self._network = self._builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
        self._parser = trt.OnnxParser(self._network, logger)  # It owns the weights, so it must outlive the build.
        if not self._parser.parse_from_file(str(model)):  # Unlike `parse`, this method finds external weights.
            errors = [self._parser.get_error(index) for index in range(self._parser.num_errors)]
            # A description can be just "false", so name the node too.
            causes = "; ".join(
                f"{error.node_operator()} node {error.node_name()!r}: {error.desc()}" for error in errors
            )
            raise RuntimeError(f"TensorRT could not parse the ONNX file: {causes or 'it gave no reason'}")
        self._inputs = [self._network.get_input(index) for index in range(self._network.num_inputs)]

    def layers(self, *type_names: str) -> list[Any]:
        """Return the layers whose type has one of these names."""
        layers = map(self._network.get_layer, range(self._network.num_layers))
        return [layer for layer in layers if layer.type.name in type_names]

    def output_names(self) -> list[str]:
        """Return the names of the outputs in the file's order, which an engine does not promise to keep."""
        return [self._network.get_output(index).name for index in range(self._network.num_outputs)]

    def shape_inputs(self) -> set[str]:
        """Return the names of the inputs whose values decide shapes."""
        return {tensor.name for tensor in self._inputs if tensor.is_shape_tensor}

    def profile(self, shapes: Sequence[Rows], integers: Mapping[int, Rows]) -> Any | None:
        """Return an optimisation profile that covers all calls and is tuned for the first call.

        `shapes` has the shape of each input of each call. `integers` has the values of each of the `shape_inputs`, by
        the input's position. Returns None if the network's shapes are fixed.
        """
        dynamic = {tensor.name for tensor in self._inputs if -1 in tuple(tensor.shape)}
        shape_inputs = self.shape_inputs()
        if not dynamic and not shape_inputs:
            return None
        profile = self._builder.create_optimization_profile()
        for index, input_shapes in enumerate(zip(*shapes, strict=True)):
            name = f"input_{index}"
            if name in dynamic:
                profile.set_shape(name, *_span(input_shapes))
            if name in shape_inputs and index in integers:
                profile.set_shape_input(name, *_span(integers[index]))
        return profile

    def config(self, tf32: bool, options: Mapping[str, Any]) -> Any:
        """Return a builder configuration with TF32 turned on or off, and with the user's options."""
        config = self._builder.create_builder_config()
        if tf32:
            config.set_flag(self._trt.BuilderFlag.TF32)
        else:
            config.clear_flag(self._trt.BuilderFlag.TF32)  # TF32 is on by default.
        if "workspace_mb" in options:
            config.set_memory_pool_limit(self._trt.MemoryPoolType.WORKSPACE, options["workspace_mb"] << 20)
        if "optimization_level" in options:
            config.builder_optimization_level = options["optimization_level"]
        if "max_aux_streams" in options:
            config.max_aux_streams = options["max_aux_streams"]
        return config

    def build(self, config: Any, profile: Any | None, strict: bool) -> Any:
        """Build and return the serialised engine.

        With `strict`, raise if TensorRT warns that the engine cannot serve the profile's smallest or largest shapes.
        """
        if profile is not None and config.add_optimization_profile(profile) < 0:
            raise self._logger.failure("accept the shapes")
        plan = self._builder.build_serialized_network(self._network, config)
        if plan is None:
            raise self._logger.failure("build the engine")
        if strict and self._logger.inconsistent:
            raise RuntimeError(
                f"TensorRT built an engine that cannot serve every shape: {self._logger.inconsistent[0]}"
            )
        return plan
