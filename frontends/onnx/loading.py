"""Reads a model file and the tensors in it or beside it."""

import contextlib
import math
from dataclasses import dataclass
from pathlib import Path
from typing import cast

import numpy as np
import onnx
from google.protobuf.message import DecodeError, Message
from onnx import ModelProto, SparseTensorProto, TensorProto, numpy_helper

from dialects.diagnostics import Error, limits
from dialects.nn.weights import MOST_SMALL_ELEMENTS
from frontends.onnx.errors import check_shape, check_table, require
from frontends.onnx.tensors import Tensor, numpy_type
from frontends.refusals import Refusal


class BadDataFile(Refusal):
    """One fault of an external data file, however many tensors it holds."""

    def __init__(self, location: str, cause: str, remedy: str) -> None:
        super().__init__(cause, remedy)
        self.place = f"external data {location!r}"


@dataclass(frozen=True)
class Source:
    model: ModelProto
    path: Path | None
    no_weights: bool = False

    def tensor(self, stored: TensorProto | SparseTensorProto, name: str = "") -> Tensor:
        """With `no_weights`, external data is read only if it is there and may be a shape."""
        external = isinstance(stored, TensorProto) and stored.data_location == TensorProto.EXTERNAL
        if not (self.no_weights and external):
            return Tensor.of(self.read(stored), name)
        check_shape(stored.dims)
        dtype = numpy_type(cast(TensorProto, stored).data_type)
        if dtype == np.int64 or math.prod(stored.dims) <= MOST_SMALL_ELEMENTS:
            with contextlib.suppress(BadDataFile):
                return Tensor.of(self.read(stored), name)
        return Tensor(dtype, name=name, absent=tuple(stored.dims))

    def read(self, tensor: TensorProto | SparseTensorProto) -> np.ndarray:
        check_shape(tensor.dims)
        try:
            if isinstance(tensor, SparseTensorProto):
                return self._read_sparse(tensor)
            numpy_type(tensor.data_type)
            if tensor.data_location == TensorProto.EXTERNAL:
                raw = self._read_external(tensor)
                tensor = TensorProto(dims=tensor.dims, data_type=tensor.data_type, raw_data=raw)
            return numpy_helper.to_array(tensor)
        except (ValueError, TypeError, IndexError):
            raise Refusal(f"its data does not fit its shape {list(tensor.dims)}") from None

    def _read_sparse(self, tensor: SparseTensorProto) -> np.ndarray:
        check_table(*tensor.dims)
        values, indices = self.read(tensor.values), self.read(tensor.indices)
        dense = np.zeros(tensor.dims, values.dtype)
        if indices.ndim == 1:
            dense.reshape(-1)[indices] = values
        else:
            dense[tuple(indices.T)] = values
        return dense

    def _read_external(self, tensor: TensorProto) -> bytes:
        entries = {entry.key: entry.value for entry in tensor.external_data}
        location = entries.get("location", "")
        file = self._data_file(location)
        most = math.prod(tensor.dims) * numpy_type(tensor.data_type).itemsize
        offset, length = int(entries.get("offset", 0)), int(entries.get("length", most))
        cause = f"its offset {offset} and length {length} do not fit its shape {list(tensor.dims)}"
        require(offset >= 0 and 0 <= length <= most, cause)
        try:
            if offset + length > file.stat().st_size and "length" in entries:
                raise BadDataFile(location, "the file is cut short", "Copy or download it again")
            with file.open("rb") as stream:
                stream.seek(offset)
                return stream.read(length)
        except (OSError, OverflowError) as error:
            raise BadDataFile(location, f"it cannot be read ({error})", "Check the file") from None

    def _data_file(self, location: str) -> Path:
        if self.path is None:
            cause = "a model in memory has no folder to read it from"
            raise BadDataFile(location, cause, "Pass the model's path, or load its data first")
        remedy = "Keep the data file in the model's folder"
        file = (self.path.parent / location).resolve()
        # A download cache links both the model and its data into one other folder.
        folders = self.path.parent.resolve(), self.path.resolve().parent
        climbs = Path(location).is_absolute() or ".." in Path(location).parts
        if climbs or not any(file.is_relative_to(folder) for folder in folders):
            raise BadDataFile(location, "it points outside the model's folder", remedy)
        if not file.is_file():
            remedy += ", or compile with --no-weights"
            raise BadDataFile(location, f"there is no such file beside {self.path}", remedy)
        return file


def _has_broken_name(message: Message) -> bool:
    """Protobuf hands over a string that is not UTF-8 as bytes."""
    for field in message.DESCRIPTOR.fields:
        if field.type not in (field.TYPE_STRING, field.TYPE_MESSAGE) or field.name == "doc_string":
            continue
        found = getattr(message, field.name)
        items = found if field.is_repeated else [found] * message.HasField(field.name)
        for item in items:
            if isinstance(item, bytes) or (isinstance(item, Message) and _has_broken_name(item)):
                return True
    return False


def load(model: str | Path | ModelProto) -> Source:
    if isinstance(model, ModelProto):
        source = Source(model, None)
    else:
        try:
            if Path(model).stat().st_size > limits.MOST_ONNX_BYTES:
                raise Error(
                    f"{model} is past the limit of {limits.MOST_ONNX_BYTES // limits.GIB} GiB for "
                    "an ONNX file. Save the model with its weights as external data."
                )
            parsed = onnx.load_model(model, format="protobuf", load_external_data=False)
        except OSError as error:
            reason = (error.strerror or str(error)).lower()
            raise Error(f"{model}: {reason}. Give the path of an .onnx file.") from None
        except DecodeError:
            raise Error(
                f"{model}: this is not an ONNX model, or it is cut short. Export or copy it again."
            ) from None
        source = Source(parsed, Path(model))
    if not source.model.graph.output or not source.model.opset_import:
        raise Error(
            f"{source.path or 'the model'}: it has no outputs or no opset, so it is not a whole "
            "ONNX model. Export or copy it again."
        )
    if _has_broken_name(source.model):
        raise Error(
            f"{source.path or 'the model'}: a name in it is not UTF-8, so it is damaged. Export or "
            "copy it again."
        )
    return source
