"""The interface between torchderby and a compiler.

A backend subclasses `Backend`, which describes the compiler and builds a model, and `Runnable`, which runs the loaded
model. The rest is optional. A runnable may also inherit from `Chained`, `Profiled` or `OnGpu`, and a backend may return
a `Deployment` to support `torchderby save` and a `Reproduction` to support `torchderby explain`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from harness.core.mix import WEIGHTS, Mix
from harness.core.notes import Note
from harness.core.recipes import PLAIN, Recipe

Form = Literal["module", "exported", "onnx"]  # the form in which a backend reads a model
Shapes = tuple[tuple[int, ...], ...]  # the shape of each input tensor of a call


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The settings with which a backend must build and run a model.

    Attributes:
        device: "cpu" or "cuda".
        threads: The number of CPU threads that the runtime must use.
        precision: "fp32", "tf32", "fp16", "bf16", "amp" or "int8". The backend's source is already cast to this
            precision, and at int8 an exported file is already quantised.
        mix: How that was done: the `int8_method`, the `calibration`, and the modules in `keep_float`.
        options: The user's `--option` values for this backend, by their names without the backend's prefix.
        shapes: The input shapes of the calls that the build must serve. Each entry holds the shape of every input
            tensor of a call. If there are several entries, optimise for the first.
        integers: The values that each small integer input takes, by the input's position, beginning with the example's
            values. A compiler may need them when such an input decides a shape. Only the `build` of a backend that
            reads ONNX gets them.
        chained: Whether the model is one of the two graphs of a generation, whose outputs are the next call's inputs.
        interleaved: Whether the model is a part of a larger one, so that other code uses the cores between its calls.
        training: Whether the model returns a loss, on which torchderby then calls `backward`.
        recipe: The recipe to build with, from the list that `Backend.recipes` returned.
    """

    device: str
    threads: int
    precision: str = "fp32"
    mix: Mix = field(default_factory=Mix)
    options: Mapping[str, Any] = field(default_factory=dict)
    shapes: tuple[Shapes, ...] = ()
    integers: Mapping[int, Sequence[Sequence[int]]] = field(default_factory=dict)
    chained: bool = False
    interleaved: bool = False
    training: bool = False
    recipe: Recipe = PLAIN

    @property
    def computes_in_integers(self) -> bool:
        """Return whether the source has quantised activations, so that a build must have integer kernels."""
        return self.precision == "int8" and self.mix.int8_method != WEIGHTS

    def at(self, precision: str) -> "Settings":
        """Return these settings at another precision, with the part of the mix that applies there."""
        return replace(self, precision=precision, mix=self.mix.at(precision))

    def uses(self, addition: str) -> bool:
        """Return whether the recipe has this addition. An option of the same name overrides the recipe."""
        return bool(self.options.get(addition, addition in self.recipe))

    def effective_precision(self, uses_tf32: bool) -> str:
        """Return the precision for `Runnable.effective` to report, given whether the runtime has TF32 turned on.

        Only TF32 is a setting of the runtime. Every other precision follows from the types in the model.
        """
        if uses_tf32:
            return "tf32"
        return "fp32" if self.precision == "tf32" else self.precision


class Runnable(ABC):
    """A loaded model, as `Backend.load` returns it.

    torchderby binds the inputs, calls the runnable many times, and reads the outputs after some of those calls. Between
    calls it writes new values into the bound tensors, and it binds again when their shapes change.
    """

    @abstractmethod
    def bind(self, inputs: tuple[Any, ...], kwargs: Mapping[str, Any]) -> None:
        """Store the arguments for the calls that follow. This method is not timed.

        The tensors are on the device, and stay allocated during those calls. Their values change from call to call, so
        keep the tensors or their addresses, and not a copy.

        A backend that reads a module gets the arguments as the module takes them. A backend that reads a file gets
        only the tensors, contiguous and in the file's order, and `kwargs` is empty.
        """

    @abstractmethod
    def __call__(self) -> None:
        """Run the model once on the bound inputs, and wait until the device has finished. This is the timed call."""

    @abstractmethod
    def outputs(self) -> Any:
        """Return the last call's outputs, either nested as the module returns them or as a list in the file's order."""

    @abstractmethod
    def effective(self) -> Mapping[str, Any]:
        """Return the settings that the runtime reports, by their names in `Settings`, as in `{"threads": 4}`.

        The row fails if a value differs from the requested value. Leave out any setting that cannot be read back.
        """

    def note(self) -> str | Note | None:
        """Return a sentence about this build to show with its row, or None."""
        return None

    def compilations(self) -> int:
        """Return how many times the runtime has compiled so far. Override this if a call can trigger compilation."""
        return 0

    def recompilations(self) -> int | None:
        """Return how many times the runtime has compiled a part of the model again, or None if that does not apply."""
        return None

    def graph_breaks(self) -> int | None:
        """Return how many times the compiler left a part of the model to Python, or None if that does not apply."""
        return None


@dataclass(frozen=True)
class ProfileStep:
    """An entry of a profile: the time that an operator or a kernel took in a single call.

    Attributes:
        operator: The name of the operator or the kernel.
        ms: The time in milliseconds.
        names: The names of the step's ONNX nodes, or of their outputs.
        sizes: The number of elements in each of the step's inputs, weights and results.
        module: The path of the module that the step belongs to. If this is None, torchderby looks for the module by
            `names`, and then by `sizes`.
        fell_back: Whether the step ran on the CPU although another device was requested.
    """

    operator: str
    ms: float
    names: Sequence[str] = ()
    sizes: Sequence[int] = ()
    module: str | None = None
    fell_back: bool = False


class Profiled(ABC):
    """A mixin for a runnable whose runtime has a profiler."""

    @abstractmethod
    def profile(self, calls: int, clock: Callable[[], float]) -> list[list[ProfileStep]]:
        """Run the model `calls` times on the bound inputs, and return the steps of each call.

        `clock` returns the time in seconds, for a runtime that does not time its own steps. The runnable is not timed
        afterwards, so profiling may leave it slower.
        """


class Chained(ABC):
    """A mixin for a runnable that keeps a generation's key-value cache in the runtime's own buffers.

    For a runnable without this mixin, torchderby copies the cache at every step.
    """

    @abstractmethod
    def advance(self, inputs: Sequence[Any], state: Sequence[Any]) -> tuple[Any, Sequence[Any]]:
        """Run the graph once, and return its first output as a NumPy array together with the new state.

        The graph's arguments are the NumPy arrays in `inputs`, followed by `state`. The state is whatever the previous
        call of `advance` returned, on either of the generation's two graphs. The new state holds the remaining outputs
        in any form that suits the runtime, and the next call must not overwrite it.
        """


class Restored(ABC):
    """A mixin for a runnable whose calls change its state, so that each must start from the same state."""

    @abstractmethod
    def restore(self) -> None:
        """Put the state back. torchderby calls this before every call, and does not time it."""


class OnGpu(ABC):
    """A mixin for a runnable that reports how it uses the GPU. Its methods are called only if the device is CUDA."""

    @abstractmethod
    def stream(self) -> Any:
        """Return the `torch.cuda.Stream` on which the kernels run, or None if the stream is unknown."""

    @abstractmethod
    def replays_graph(self) -> bool | None:
        """Return whether a call replays a CUDA graph, or None if that is unknown.

        torchderby calls this after verification, so the method may run the model to find out.
        """


@dataclass(frozen=True, kw_only=True)
class Deployment:
    """Tells `torchderby save` how a saved folder runs the backend's artefact.

    Attributes:
        runtime: A Python file that does not import torchderby. The saved folder gets a copy, as backend.py. The file
            defines `load(folder, device, threads)`, which reads what `Backend.build` wrote from `folder / "artefact"`,
            and returns a function from a list of inputs to the outputs, in the artefact's order. If the file imports
            torch at its top, the inputs are tensors on the device and the outputs are tensors. Otherwise both are
            NumPy arrays.
        packages: The distributions that the file needs besides NumPy and torch, beginning with the distribution whose
            version `Backend.version` returns. requirements.txt lists those that were installed during the run.
        substitutes: A map from a distribution to the name under which requirements.txt lists it.
        loads_module: Whether the file needs the pickled module, `folder / "model.pt"`.
    """

    runtime: Path
    packages: list[str] = field(default_factory=list)
    substitutes: dict[str, str] = field(default_factory=dict)
    loads_module: bool = False


@dataclass(frozen=True, kw_only=True)
class Reproduction:
    """Tells `torchderby explain` how to write a script that shows the backend's fault without torchderby.

    Attributes:
        template: A Jinja template for a function `run(calls)`, which compiles the model, calls it on each list of
            tensors, and returns the last call's outputs. The function should use the plain recipe, because a row is
            failed or wrong only if the plain recipe is.
        variables: Values for the template. The template also gets the `row`, the user's `options`, the backend's
            `reads` and `runs`, and the function `quoted`, which writes a value as a Python literal.
        files: The files to copy beside the script, as a map from the copy's name to the path.
        option_files: The options whose value is a file to copy, as a map from the option to the copy's name.
        packages: The distributions that the script needs besides NumPy and torch.
    """

    template: Path
    variables: dict[str, Any] = field(default_factory=dict)
    files: dict[str, Path] = field(default_factory=dict)
    option_files: dict[str, str] = field(default_factory=dict)
    packages: list[str] = field(default_factory=list)


class Backend(ABC):
    """A compiler. Register a subclass in the entry-point group `torchderby.backends`.

    A subclass must define `version` and `load`, and its constructor takes no arguments. torchderby first asks the
    backend what it can do, then calls `build` and caches the folder that `build` wrote, and then calls `load`. These
    steps run in different processes, so an instance cannot carry state from one step to the next. Import the compiler
    inside the methods, and raise an exception to report a failure.

    Attributes:
        reads: The form of the `source` that `build` and `load` receive: a `Workload` on the device for "module", the
            path of a `torch.export` archive for "exported", or the path of an ONNX file for "onnx".
        runs: False if the backend only builds. `load` is then never called.
        dynamic_int8: True if the backend has kernels for ONNX Runtime's dynamically quantised operators. Otherwise its
            int8 file always has QuantizeLinear and DequantizeLinear nodes.
        times_kernels: True if the compiler may time kernels to choose among them. Nothing else then runs while the
            backend builds or loads.
        takes_torchscript: False if the backend reads a module but cannot compile a TorchScript module.
        traces: True if `build` records a single call of a module, and so keeps only the branches that this call took.
            A build for several shapes is then limited to those for which `torch.export` finds the same branches.
        trains: True if, with `Settings.training`, the runnable's output has gradients for the module's own parameters.
        libraries: The names of the slow imports that `load` needs. torchderby may import them before it forks a worker
            and before the model's code runs, so they must be safe to import then.
        may_be_slower: The additions of a recipe that make some models slower. A run also times a build without them.
    """

    reads: Form = "module"
    runs: bool = True
    dynamic_int8: bool = False
    times_kernels: bool = True
    takes_torchscript: bool = True
    traces: bool = False
    trains: bool = False
    libraries: tuple[str, ...] = ()
    may_be_slower: tuple[str, ...] = ()

    @abstractmethod
    def version(self) -> str:
        """Return the compiler's version. This is called only if `unavailable` returned None."""

    def packages(self, device: str) -> list[str]:
        """Return the pip requirements that install the compiler.

        The first must be the package whose version `version` returns, because `--backend NAME==VERSION` pins it.
        """
        return []

    def unavailable(self, device: str) -> str | None:
        """Return a sentence that says why the backend cannot run on `device` and what would help, or None if it can."""
        return None

    def declines(self, device: str, precision: str, dynamic: bool) -> str | None:
        """Return a sentence that says why the backend does not support this combination, or None if it does.

        `dynamic` means that a single build must serve several shapes. Decline any precision that the runtime would
        silently replace with another. The default declines every precision but fp32.
        """
        return None if precision == "fp32" else "It runs only in fp32."

    def at_int8(self) -> "Backend":
        """Return the backend to use at int8. Override this if int8 needs another `reads` or another way to build."""
        return self

    def recipes(self, settings: Settings) -> list[Recipe]:
        """Return the ways to set the compiler up, beginning with the fastest and ending with the plain recipe, `()`.

        A recipe is a tuple that names additions to the compiler's plain use. torchderby passes a recipe to `build` and
        `load` as `settings.recipe`, and tries a plainer recipe if the result fails or is wrong. The list may depend
        only on `settings.device`, `settings.precision` and `settings.chained`.
        """
        return [PLAIN]

    def refuses(self, option: str, value: Any) -> str | None:
        """Return a clause that says what is wrong with an `--option`, or None to accept it into `Settings.options`.

        This is called even if the backend is unavailable. The default refuses every option.
        """
        return "it takes no options"

    def note(self, device: str) -> str | None:
        """Return a sentence to show with all of this backend's results, or None."""
        return None

    def build(self, source: Any, settings: Settings, folder: Path) -> None:
        """Compile `source`, and write the artefact into `folder`.

        A backend whose compiler cannot save its result leaves this method out, and compiles in `load`.
        """
        return

    @abstractmethod
    def load(self, source: Any, settings: Settings, folder: Path) -> Runnable:
        """Load the artefact that `build` wrote into `folder`, and return the model ready to be bound and called."""

    def deployment(self, device: str) -> Deployment | None:
        """Return how a saved folder runs the artefact. With None, `torchderby save` refuses the backend."""
        return None

    def finish_saving(self, folder: Path, settings: Settings, inputs: Sequence[str], outputs: Sequence[str]) -> None:
        """Make any last change to a saved folder, before torchderby verifies the folder.

        `inputs` and `outputs` are the model's own names for its inputs and outputs, in the artefact's order.
        """
        return

    def reproduction(self, device: str) -> Reproduction | None:
        """Return how a standalone script calls the compiler.

        With None, `torchderby explain` still finds the layer at fault, but writes no script.
        """
        return None
