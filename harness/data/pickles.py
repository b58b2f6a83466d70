"""Read what `torch.save` or `pickle.dump` wrote, without importing or calling anything that the file names.

Every class or function in the file becomes an empty `Record` that keeps what it is given. Tensors and arrays are then
made from those records' bytes, shapes and strides.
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

_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C  # opens a file of torch 1.5 or older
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
# A file that asks for one of these was made to run code, and its owner should hear that. Safety does not rest on this.
_ALARMING = {"os", "posix", "nt", "subprocess", "sys", "socket", "shutil", "runpy", "importlib", "pty", "webbrowser"}
_ALARMING_BUILTINS = {"eval", "exec", "compile", "open", "__import__"}


class Record(dict[Any, Any]):
    """What stands in for an object, or for the result of a call."""

    origin = ""
    arguments: tuple[Any, ...] = ()
    state: Any = None

    def __new__(cls, *arguments: Any, **_: Any) -> "Record":
        record = super().__new__(cls)
        record.arguments = arguments
        return record

    def __init__(self, *arguments: Any) -> None:
        if self.origin == "collections.OrderedDict":  # Python 2 passes the items
            self.update(*arguments)

    def __hash__(self) -> int:  # type: ignore[override]
        return id(self)

    def __call__(self, *arguments: Any) -> "Record":
        return Record(*arguments)

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def extend(self, items: Iterable[Any]) -> None:
        """A list of a class of its own holds no weights."""


class _Storage:
    def __init__(self, kind: Any) -> None:
        name = kind.origin.rpartition(".")[2].removesuffix("Storage")
        if name not in _STORAGES:
            raise BadInput(f"it holds tensors of the type {name}, and only plain numbers are read")
        self.dtype = _STORAGES[name]
        self.values = torch.empty(0, dtype=self.dtype)

    def fill(self, data: bytes) -> None:
        if data:
            self.values = torch.frombuffer(bytearray(data), dtype=self.dtype)


class _Reader(pickle.Unpickler):
    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file, encoding="latin1")  # as Python 2 wrote arrays
        self.storages: dict[str, _Storage] = {}

    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] in _ALARMING or ("builtin" in module and name in _ALARMING_BUILTINS):
            raise BadInput(f"it asks for {module}.{name}, which can run code; nothing was run, but do not trust it")
        return type("Record", (Record,), {"origin": f"{module}.{name}"})

    def persistent_load(self, identity: Any) -> Any:
        if identity[0] == "module":  # an old file has each module's class here, with its source
            return identity[1]
        return self.storages.setdefault(identity[2], _Storage(identity[1]))


def _members(archive: zipfile.ZipFile) -> dict[str, str]:
    return {name.partition("/")[2]: name for name in archive.namelist()}


def _zipped(path: Path) -> Any:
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
    """The type and shape of each input that a TorchScript file was traced with. Empty unless all are tensors."""
    with zipfile.ZipFile(path) as archive:
        if (member := _members(archive).get("traced_inputs.pkl")) is None:
            return []
        by_method = _Reader(io.BytesIO(archive.read(member))).load().arguments[0]  # each container comes with its type
    given = by_method["forward"].arguments[0] if "forward" in by_method else []
    if not all(isinstance(one, Record) and one.origin.endswith("_rebuild_tensor_v2") for one in given):
        return []
    return [(one.arguments[0].dtype, tuple(one.arguments[2])) for one in given]


def _streamed(file: IO[bytes]) -> Any:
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
    with path.open("rb") as file:
        return _zipped(path) if file.peek(2).startswith(b"PK") else _streamed(file)


def _bytes(data: Any) -> bytes:
    """Old protocols write bytes as text, or as a call that encodes it."""
    data = data.arguments[0] if isinstance(data, Record) else data
    return data.encode("latin1") if isinstance(data, str) else bytes(memoryview(data))


def _array(data: Any, dtype: Record, shape: Any, fortran: bool) -> torch.Tensor | None:
    if dtype.arguments[0][0] not in "fiubc":
        return None
    kind = np.dtype(dtype.state[1] + dtype.arguments[0])
    values = np.frombuffer(_bytes(data), kind)
    return torch.tensor(values.astype(kind.newbyteorder("=")).reshape(shape, order="F" if fortran else "C"))


def tensor_of(value: Any) -> torch.Tensor | None:
    """The tensor or array that this value stands for, if any."""
    if not isinstance(value, Record):
        return None
    package, name, arguments = value.origin.partition(".")[0], value.origin.rpartition(".")[2], value.arguments
    if package == "torch" and name in ("_rebuild_tensor", "_rebuild_tensor_v2"):
        storage, offset, shape, strides = arguments[:4]
        if isinstance(storage, Record):  # `pickle.dump` writes each storage as a file of its own
            storage = _streamed(io.BytesIO(_bytes(storage.arguments[0])))
        return torch.as_strided(storage.values, tuple(shape), tuple(strides), offset)
    if package == "torch" and name.startswith("_rebuild_parameter"):
        return tensor_of(arguments[0])
    if package == "numpy" and name == "_reconstruct":
        shape, dtype, fortran, data = value.state[-4:]
        return _array(data, dtype, shape, fortran)
    if package == "numpy" and name == "_frombuffer":
        return _array(arguments[0], arguments[1], arguments[2], arguments[3] == "F")
    return None
