"""Safetensors files, and dataclasses whose fields are stored in them."""

import inspect
import json
import mmap
from pathlib import Path
from typing import Any, ClassVar, Self, get_type_hints

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import load_file, save_file

from kgcover.common.arrays import NamedArrays
from kgcover.common.records import get_stored_keys
from kgcover.errors import CorruptFileError

# A smaller file is read into memory, so that a later change to it has no effect.
MIN_MMAP_BYTES = 2**26


def save_tensors(arrays: NamedArrays, path: Path, metadata: dict[str, str] | None = None) -> None:
    """Write `arrays` to `path`, raising OSError on failure."""
    contiguous_arrays = {key: np.asarray(array, order="C") for key, array in arrays.items()}
    try:
        save_file(contiguous_arrays, path, metadata)
    except SafetensorError as error:
        raise OSError(f"{path} cannot be written: {error}") from None


def _map_tensors(path: Path) -> NamedArrays:
    """Memory-map the arrays of `path`. safetensors would copy them, so it checks the header."""
    with safe_open(path, "numpy") as reader, path.open("rb") as file:
        content = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
        data_start = 8 + int.from_bytes(content[:8], "little")
        header = json.loads(content[8:data_start])
        arrays = {}
        for key in reader.keys():  # noqa: SIM118
            begin, end = header[key]["data_offsets"]
            if end - begin < mmap.PAGESIZE:
                arrays[key] = reader.get_tensor(key)
            else:
                dtype = reader.get_slice(key)[:1].dtype
                arrays[key] = np.ndarray(header[key]["shape"], dtype, content, data_start + begin)
    return arrays


def has_tensors(path: Path) -> bool:
    """Return whether the file at `path` holds any array. Only its header is read."""
    with safe_open(path, "numpy") as reader:
        return bool(reader.keys())


def load_tensors(path: Path) -> NamedArrays:
    """Read the arrays of `path`, memory-mapped if it is large. 0-d arrays become scalars."""
    arrays = _map_tensors(path) if path.stat().st_size >= MIN_MMAP_BYTES else load_file(path)
    return {key: array if array.ndim else array.item() for key, array in arrays.items()}


def _flatten(record: Any) -> NamedArrays:
    """Return the fields of `record` by stored key. A named tuple's key prefixes its fields'."""
    tensors: NamedArrays = {}
    for name, key in get_stored_keys(type(record)).items():
        value = getattr(record, name)
        if isinstance(value, tuple):
            tensors |= {key + suffix: tensor for suffix, tensor in _flatten(value).items()}
        elif value is not None:
            tensors[key] = value
    return tensors


class TensorRecord:
    """A dataclass of arrays and scalars, stored in a safetensors file.

    Each field declares its key with `stored_as`. A field whose value is None is omitted, and only
    a field with a default may be absent. Classes with disjoint keys can share one file.
    """

    __dataclass_fields__: ClassVar[dict[str, Any]]

    def save(self, path: Path, *others: TensorRecord) -> None:
        """Write the fields of this record and of `others` to `path`."""
        path.parent.mkdir(parents=True, exist_ok=True)
        tensors: NamedArrays = {}
        for record in (self, *others):
            tensors |= _flatten(record)
        save_tensors(tensors, path)

    @classmethod
    def load(cls, path: Path) -> Self:
        """Read a file that holds this record alone."""
        with TensorReader(path) as reader:
            return reader.read(cls)


class TensorReader:
    """Reads the records of one file, and on exit checks that every key belongs to one of them.

    Raises:
        CorruptFileError: If a required key is missing, or the file has an unknown key.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self._unread = load_tensors(path)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if self._unread and error_type is None:
            raise CorruptFileError(f"{self._path} has unknown keys: {sorted(self._unread)}.")

    def read[Value](self, record_type: type[Value], prefix: str = "") -> Value:
        """Return the record of `record_type` whose keys start with `prefix`."""
        values = {}
        field_types = get_type_hints(record_type)
        parameters = inspect.signature(record_type).parameters
        for name, key in get_stored_keys(record_type).items():
            is_named_tuple = hasattr(field_types[name], "_fields")
            if is_named_tuple:
                values[name] = self.read(field_types[name], prefix + key)
            elif prefix + key in self._unread:
                values[name] = self._unread.pop(prefix + key)
            elif parameters[name].default is inspect.Parameter.empty:
                raise CorruptFileError(f"{self._path} lacks the key {prefix + key!r}.")
        return record_type(**values)

    def read_optional[Value](self, record_type: type[Value]) -> Value | None:
        """Return the record of `record_type`, or None if the file has none of its keys."""
        keys = get_stored_keys(record_type).values()
        return None if self._unread.keys().isdisjoint(keys) else self.read(record_type)
