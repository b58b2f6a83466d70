"""The interface between torchderby and a compiler.

A backend needs only a `Backend` and a `Runnable`. The other classes here are optional additions to one of them.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from harness.core.recipes import PLAIN, Recipe

Form = Literal["module", "exported", "onnx"]
Shapes = tuple[tuple[int, ...], ...]


@dataclass(frozen=True, kw_only=True)
class Settings:
    """What a backend is asked for.

    Each entry of `shapes` holds the shape of every input tensor of one call. If there are several, one build must serve
    them all, and the first is the one to optimise for. `integers` has the values that each small integer input takes,
    by its position and with the example's first, since a compiler may need them to plan shapes. A `chained`
    build is a graph of a generation, whose outputs are the next call's inputs. `options` are the user's, and `recipe`
    is one of `Backend.recipes`.
    """

    device: str
    threads: int
    precision: str = "fp32"
    options: Mapping[str, Any] = field(default_factory=dict)
    shapes: tuple[Shapes, ...] = ()
    integers: Mapping[int, Sequence[Sequence[int]]] = field(default_factory=dict)
    chained: bool = False
    recipe: Recipe = PLAIN

    def uses(self, addition: str) -> bool:
        """Return whether the recipe has this addition. An option of the same name overrides the recipe."""
        return bool(self.options.get(addition, addition in self.recipe))

    def effective_precision(self, uses_tf32: bool) -> str:
        """For `Runnable.effective`. TF32 is a switch of the runtime, and other precisions are the model's own types."""
        if uses_tf32:
            return "tf32"
        return "fp32" if self.precision == "tf32" else self.precision


class Runnable(ABC):
    """A loaded model."""

    @abstractmethod
    def bind(self, inputs: tuple[Any, ...], kwargs: Mapping[str, Any]) -> None:
        """Take the arguments of the calls to come; their tensors are on the device and outlive those calls.

        A backend that reads a file gets the tensors alone, contiguous and in the file's order, and no `kwargs`.
        """

    @abstractmethod
    def __call__(self) -> None:
        """Run once, and return when the device has finished. Only this is timed."""

    @abstractmethod
    def outputs(self) -> Any:
        """The last call's result: as the module returns it, or as a list in the file's order."""

    @abstractmethod
    def effective(self) -> Mapping[str, Any]:
        """The settings that the runtime says it uses, by their names in `Settings`."""

    def note(self) -> str | None:
        """A sentence about this build that readers of its row should see."""
        return None

    def compilations(self) -> int:
        """How often the runtime has compiled so far, if it can do that in a call."""
        return 0

    def recompilations(self) -> int | None:
        """How often it has compiled a piece of the model that it had compiled before, if it can do that."""
        return None

    def graph_breaks(self) -> int | None:
        """How often the compiler has had to split the model's graph and leave a part to Python, if it can do that."""
        return None


@dataclass(frozen=True)
class Step:
    """One operator or kernel in one call.

    If `module` is not known, it is found from `names`, those of the step's ONNX nodes or their outputs, or else from
    `sizes`: how many values each of its inputs, weights and results has.
    """

    operator: str
    ms: float
    names: Sequence[str] = ()
    sizes: Sequence[int] = ()
    module: str | None = None
    fell_back: bool = False  # to the CPU, from the device that was asked for


class Profiled(ABC):
    """A runnable that has a profiler."""

    @abstractmethod
    def profile(self, calls: int, clock: Callable[[], float]) -> list[list[Step]]:
        """The steps of each of that many calls on the bound inputs. Afterwards it need not be fit for timing."""


class Chained(ABC):
    """A runnable that keeps a generation's cache in its own buffers. For any other, each step copies the cache."""

    @abstractmethod
    def advance(self, inputs: Sequence[Any], state: Sequence[Any]) -> tuple[Any, Sequence[Any]]:
        """Run once on these NumPy `inputs`, followed by `state`, which this or the other graph has returned.

        Returns the first output as a NumPy array, and the others as they are. The next call must not overwrite those.
        """


class OnGpu(ABC):
    """A runnable that can say how it uses the GPU. It is asked only if the device is CUDA."""

    @abstractmethod
    def stream(self) -> Any:
        """The `torch.cuda.Stream` that its kernels go to, or None if that is not known."""

    @abstractmethod
    def replays_graph(self) -> bool | None:
        """Whether its calls replay a CUDA graph, if that is known. Asked after verification, and it may make a call."""


@dataclass(frozen=True, kw_only=True)
class Deployment:
    """What `torchderby save` needs to know about a backend.

    `runtime` is a file that imports nothing of torchderby, and is copied into the saved folder as backend.py. Its
    `load(folder, device, threads)` finds what `build` wrote in `folder / "artefact"`, and returns a function from a
    list of inputs to their outputs, in the artefact's order. If the file imports torch at its top, the inputs are
    tensors on the device and the function returns tensors. Otherwise both are NumPy arrays.

    `packages` are the distributions that it needs besides NumPy and torch; requirements.txt lists those that the run
    had. The first is the one whose version `Backend.version` gives. `substitutes` has any to list under another name.
    """

    runtime: Path
    packages: list[str] = field(default_factory=list)
    substitutes: dict[str, str] = field(default_factory=dict)
    loads_module: bool = False  # it needs the pickled module, `folder / "model.pt"`


@dataclass(frozen=True, kw_only=True)
class Reproduction:
    """What `torchderby explain` needs to write a script that shows a backend's fault without torchderby.

    `template` is Jinja source for a function `run(calls)`, which compiles the model, calls it on each list of tensors,
    and returns the last outputs. Besides `variables` it gets `row`, `options`, `reads`, `runs` and `quoted`. It should
    set the compiler up by the plain recipe, since a row is failed or wrong only with that recipe.
    """

    template: Path
    variables: dict[str, Any] = field(default_factory=dict)
    files: dict[str, Path] = field(default_factory=dict)  # to copy beside the script, by their names there
    option_files: dict[str, str] = field(default_factory=dict)  # options whose value is a file, and its name there
    packages: list[str] = field(default_factory=list)  # besides NumPy and torch


class Backend(ABC):
    """A compiler. Register a subclass in the entry-point group `torchderby.backends`.

    By `reads`, `source` is a `Workload` on the device, the path of a `torch.export` archive, or that of an ONNX file.
    """

    reads: Form = "module"
    runs: bool = True  # without this it only builds, and `load` is never called
    dynamic_int8: bool = False  # it has kernels for ONNX Runtime's dynamic quantisation, and not only for Q and DQ
    times_kernels: bool = True  # it may do so to choose among them, so nothing else runs while it builds or loads
    takes_torchscript: bool = True  # False if it reads a module, and can do nothing with one that is TorchScript
    libraries: tuple[str, ...] = ()  # slow imports of `load` that may be done before a fork, and before a model's code
    may_be_slower: tuple[str, ...] = ()  # additions that slow some models down, so a run also times a build without

    @abstractmethod
    def version(self) -> str:
        """The compiler's version. Asked only if the backend can run."""

    def packages(self, device: str) -> list[str]:
        """The requirements that install the compiler. NAME==VERSION pins the first, whose version `version` gives."""
        return []

    def unavailable(self, device: str) -> str | None:
        """Why this backend cannot run on `device` and what would help, or None if it can."""
        return None

    def declines(self, device: str, precision: str, dynamic: bool) -> str | None:
        """Why it cannot honestly run at this precision, or with one build for several shapes. None if it can."""
        return None if precision == "fp32" else "It runs only in fp32."

    def at_int8(self) -> "Backend":
        """What takes its place at int8, for a backend that then reads another form or builds in another way."""
        return self

    def recipes(self, settings: Settings) -> list[Recipe]:
        """Return the ways to set the compiler up, from the fastest to the plain one.

        The list may depend on `settings.device`, `precision` and `chained`. A build is given one as `settings.recipe`.
        """
        return [PLAIN]

    def refuses(self, option: str, value: Any) -> str | None:
        """What is wrong with this entry for `Settings.options`, or None. Asked even if the backend cannot run here."""
        return "it takes no options"

    def note(self, device: str) -> str | None:
        """A sentence that readers of this backend's results should see."""
        return None

    def build(self, source: Any, settings: Settings, folder: Path) -> None:
        """Write the artefact into `folder`. A backend that can save nothing leaves this out, and compiles in `load`."""
        return

    @abstractmethod
    def load(self, source: Any, settings: Settings, folder: Path) -> Runnable:
        """Load what `build` wrote, in another process."""

    def deployment(self, device: str) -> Deployment | None:
        """How a saved folder runs the artefact. Without this, `save` refuses the backend."""
        return None

    def finish_saving(self, folder: Path, settings: Settings, inputs: Sequence[str], outputs: Sequence[str]) -> None:
        """Change a saved folder before it is verified. These are the model's own names, in the artefact's order."""
        return

    def reproduction(self, device: str) -> Reproduction | None:
        """How a script calls the compiler. Without this, `explain` finds the layer at fault and writes no script."""
        return None
