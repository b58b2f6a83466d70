"""Read what `torch.save` or `pickle.dump` wrote, without importing or calling anything that the file names.

Every class or function in the file is replaced by a `Record`, which only stores its arguments and state. Tensors and
arrays are then rebuilt from the bytes, shapes and strides in those records.
"""

import io
import pickle
import zipfile
from collections.abc import Iterable
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch

from harness.core.errors import BadInput

_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C  # the first value in a file from torch 1.5 or older
_STORAGES = {
    "Double": torch.float64,
    "Float": torch.float32,
    "Half": torch.float16,
    "BFloat16": torch.bfloat16,
    "Long": torch.int64,
    "Int": torch.int32,
    "Short": torch.int16,
    "Char": torch.int8,
    "Byte": torch.uint8,
    "Untyped": torch.uint8,
    "Bool": torch.bool,
    "ComplexFloat": torch.complex64,
    "ComplexDouble": torch.complex128,
}
# A file that refers to these names was made to run code, so the user is warned. Safety does not depend on the lists,
# since nothing that a file names is ever imported.
_DANGEROUS_MODULES = {
    "os",
    "posix",
    "nt",
    "subprocess",
    "sys",
    "socket",
    "shutil",
    "runpy",
    "importlib",
    "pty",
    "webbrowser",
}
_DANGEROUS_BUILTINS = {"eval", "exec", "compile", "open", "__import__"}


class Record(dict[Any, Any]):
    """An inert placeholder for a pickled object, or for the result of a call in the pickle."""

    origin = ""  # the qualified name of the class or function that the file asked for
    arguments: tuple[Any, ...] = ()
    state: Any = None

    def __new__(cls, *arguments: Any, **_: Any) -> "Record":
        record = super().__new__(cls)
        record.arguments = arguments
        return record

    def __init__(self, *arguments: Any) -> None:
        if self.origin == "collections.OrderedDict":  # Python 2 passes the items as an argument.
            self.update(*arguments)

    def __hash__(self) -> int:  # type: ignore[override]
        return id(self)

    def __call__(self, *arguments: Any) -> "Record":
        return Record(*arguments)

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def extend(self, items: Iterable[Any]) -> None:
        """Discard the items. Pickle calls this for a subclass of list, which holds no weights."""


class _Storage:
    """The flat data behind tensors. It starts empty, since a file stores the bytes apart from the pickle."""

    def __init__(self, storage_class: Any) -> None:
        name = storage_class.origin.rpartition(".")[2].removesuffix("Storage")
        if name not in _STORAGES:
            raise BadInput(f"it holds tensors of the type {name}, and only plain numbers are read")
        self.dtype = _STORAGES[name]
        self.values = torch.empty(0, dtype=self.dtype)

    def fill(self, data: bytes) -> None:
        if data:
            self.values = torch.frombuffer(bytearray(data), dtype=self.dtype)


class _Reader(pickle.Unpickler):
    """An unpickler that makes only records and storages."""

    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file, encoding="latin1")  # Arrays from Python 2 need this encoding.
        self.storages: dict[str, _Storage] = {}

    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] in _DANGEROUS_MODULES or ("builtin" in module and name in _DANGEROUS_BUILTINS):
            raise BadInput(f"it asks for {module}.{name}, which can run code; nothing was run, but do not trust it")
        return type("Record", (Record,), {"origin": f"{module}.{name}"})

    def persistent_load(self, identity: Any) -> Any:
        if identity[0] == "module":  # An old file stores each module's class here, with its source code.
            return identity[1]
        return self.storages.setdefault(identity[2], _Storage(identity[1]))


def _members(archive: zipfile.ZipFile) -> dict[str, str]:
    """Map each member's path below the archive's top folder to its full name."""
    return {name.partition("/")[2]: name for name in archive.namelist()}


def _load_zip(path: Path) -> Any:
    """Read the zip format, which `torch.save` has written since torch 1.6."""
    with zipfile.ZipFile(path) as archive:
        members = _members(archive)
        if "constants.pkl" in members:
            raise BadInput("it is a TorchScript program; give it as the MODEL, or save its state_dict()")
        if "data.pkl" not in members:
            raise BadInput("it is a zip archive, but not one that torch.save wrote")
        if "byteorder" in members and archive.read(members["byteorder"]) != b"little":
            raise BadInput("it was written on a big-endian machine")
        reader = _Reader(io.BytesIO(archive.read(members["data.pkl"])))
        content = reader.load()
        for key, storage in reader.storages.items():
            storage.fill(archive.read(members[f"data/{key}"]))
    return content


def traced_inputs(path: Path) -> list[tuple[torch.dtype, tuple[int, ...]]]:
    """Return the dtype and shape of each input that a TorchScript file was traced with.

    Return an empty list if the file does not record its inputs, or if any input is not a tensor.
    """
    with zipfile.ZipFile(path) as archive:
        if (member := _members(archive).get("traced_inputs.pkl")) is None:
            return []
        # TorchScript wraps each container in a call that gives its type. The container is the first argument.
        by_method = _Reader(io.BytesIO(archive.read(member))).load().arguments[0]
    inputs = by_method["forward"].arguments[0] if "forward" in by_method else []
    if not all(isinstance(value, Record) and value.origin.endswith("_rebuild_tensor_v2") for value in inputs):
        return []
    return [(value.arguments[0].dtype, tuple(value.arguments[2])) for value in inputs]


def _load_stream(file: IO[bytes]) -> Any:
    """Read a plain pickle, or the sequence of pickles and raw data that `torch.save` wrote up to torch 1.5."""
    first = _Reader(file).load()
    if not isinstance(first, int) or first != _LEGACY_MAGIC:
        return first
    for _ in ("version", "system"):
        _Reader(file).load()
    reader = _Reader(file)
    content = reader.load()
    for key in _Reader(file).load():
        storage = reader.storages[key]
        size = int.from_bytes(file.read(8), "little") * storage.dtype.itemsize
        if len(data := file.read(size)) < size:
            raise EOFError("it ends inside a tensor")
        storage.fill(data)
    return content


def load(path: Path) -> Any:
    """Return the file's content, with a `Record` in place of every object. `tensor_of` turns records into tensors."""
    with path.open("rb") as file:
        return _load_zip(path) if file.peek(2).startswith(b"PK") else _load_stream(file)


def _bytes(data: Any) -> bytes:
    """Return the bytes that a pickled value stands for.

    Old pickle protocols write bytes as text, or as a call that encodes text.
    """
    data = data.arguments[0] if isinstance(data, Record) else data
    return data.encode("latin1") if isinstance(data, str) else bytes(memoryview(data))


def _array(data: Any, dtype: Record, shape: Any, fortran: bool) -> torch.Tensor | None:
    """Rebuild a NumPy array as a tensor. Return None if the array does not hold numbers."""
    if dtype.arguments[0][0] not in "fiubc":
        return None
    numpy_dtype = np.dtype(dtype.state[1] + dtype.arguments[0])
    values = np.frombuffer(_bytes(data), numpy_dtype)
    return torch.tensor(values.astype(numpy_dtype.newbyteorder("=")).reshape(shape, order="F" if fortran else "C"))


def tensor_of(value: Any) -> torch.Tensor | None:
    """Return the tensor that a record of a tensor, parameter or array stands for, or None for any other value."""
    if not isinstance(value, Record):
        return None
    package = value.origin.partition(".")[0]
    name = value.origin.rpartition(".")[2]
    arguments = value.arguments
    if package == "torch" and name in ("_rebuild_tensor", "_rebuild_tensor_v2"):
        storage, offset, shape, strides = arguments[:4]
        if isinstance(storage, Record):  # `pickle.dump` writes each storage as a nested file.
            storage = _load_stream(io.BytesIO(_bytes(storage.arguments[0])))
        return torch.as_strided(storage.values, tuple(shape), tuple(strides), offset)
    if package == "torch" and name.startswith("_rebuild_parameter"):
        return tensor_of(arguments[0])
    if package == "numpy" and name == "_reconstruct":
        shape, dtype, fortran, data = value.state[-4:]
        return _array(data, dtype, shape, fortran)
    if package == "numpy" and name == "_frombuffer":
        return _array(arguments[0], arguments[1], arguments[2], arguments[3] == "F")
    return None
