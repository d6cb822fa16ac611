"""An ONNX file, with its weights left on disk until a simulation needs them.

Parsing a model whole takes twice its size in memory, and mapping reads no weight. So the file is first skimmed at
the level of protobuf fields, and the bytes of each large initializer are passed over.
"""

import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import BinaryIO

import onnx
from google.protobuf.message import DecodeError, Message  # type: ignore[import-untyped]
from onnx import GraphProto, ModelProto, TensorProto, numpy_helper

from meshloom.errors import BadInput, Span
from meshloom.frontend.onnx.elements import bits_of
from meshloom.ir.formats import Array
from meshloom.ir.reading import unreadable
from meshloom.ir.rounding import ceil_div

MAX_GRAPH_BYTES = 2**30
MAX_FIELDS = 500_000
SMALL_BYTES = 4096

# Field numbers in onnx.proto, and protobuf's wire types.
MODEL_GRAPH, GRAPH_INITIALIZER, TENSOR_RAW_DATA = 7, 5, 9
VARINT, FIXED64, LENGTH, FIXED32 = 0, 1, 2, 5

Loader = Callable[[], Array]


@dataclass(frozen=True)
class Weight:
    """An initializer. `load` is None where the file was stripped of its values."""

    tensor: TensorProto
    load: Loader | None


def split_model(model: ModelProto) -> tuple[ModelProto, list[Weight]]:
    """A copy of a model in memory without its graph's initializers, and those. It has no folder, so weights that are
    stored outside it are absent."""
    graph = model.graph
    if not graph.output:
        raise BadInput("the model has no graph with an output")
    rest = {field.name: value for field, value in graph.ListFields() if field.name != "initializer"}
    bare = ModelProto(
        ir_version=model.ir_version,
        opset_import=model.opset_import,
        functions=model.functions,
        graph=GraphProto(**rest),
    )
    return bare, [Weight(tensor, _inside(tensor)) for tensor in graph.initializer]


def read_model(path: Path) -> tuple[ModelProto, list[Weight]]:
    """The model without its graph's initializers, and those."""
    span = Span(str(path))
    try:
        with path.open("rb") as file:
            model, tensors = _Skimmer(file, span).model()
    except OSError as error:
        raise unreadable(path, error) from None
    except DecodeError:
        raise BadInput("this is not an ONNX model, or it is cut short", span) from None
    if not model.graph.output:
        raise BadInput("this is not an ONNX model: it has no graph with an output", span)
    if not all(map(_is_text, [model, *(tensor for tensor, _ in tensors)])):
        raise BadInput("it is damaged: a name is not UTF-8 text", span)
    return model, [Weight(tensor, _loader(tensor, path, offset)) for tensor, offset in tensors]


def array_of(tensor: TensorProto) -> Array:
    """The values that a tensor holds in itself."""
    if tensor.data_location == TensorProto.EXTERNAL:
        raise BadInput(f"the constant '{tensor.name}' is stored outside the model; only initializers may be")
    try:
        return numpy_helper.to_array(tensor)
    except (ValueError, TypeError, KeyError) as error:
        raise BadInput(f"the values of '{tensor.name}' do not fit its shape and type: {error}") from None


def _is_text(message: Message) -> bool:
    """Protobuf gives bytes for a string that it cannot decode."""
    for field, value in message.ListFields():
        if field.type in (field.TYPE_STRING, field.TYPE_MESSAGE):
            for item in [value] if isinstance(value, str | bytes | Message) else value:
                if isinstance(item, bytes) or (isinstance(item, Message) and not _is_text(item)):
                    return False
    return True


class _Skimmer:
    def __init__(self, file: BinaryIO, span: Span) -> None:
        self.file, self.span = file, span
        self.fields = self.kept_bytes = 0

    def model(self) -> tuple[ModelProto, list[tuple[TensorProto, int | None]]]:
        """Parts of a message may be parsed apart and merged, so each level keeps all but the field that it enters."""
        outer, inner, tensors = bytearray(), bytearray(), []
        for graph_end in self._enter(MODEL_GRAPH, os.fstat(self.file.fileno()).st_size, outer):
            for tensor_end in self._enter(GRAPH_INITIALIZER, graph_end, inner):
                header, offset = bytearray(), None
                for _ in self._enter(TENSOR_RAW_DATA, tensor_end, header, SMALL_BYTES):
                    offset = self.file.tell()
                tensors.append((TensorProto.FromString(bytes(header)), offset))
        model = ModelProto.FromString(bytes(outer))
        model.graph.MergeFromString(bytes(inner))
        return model, tensors

    def _enter(self, wanted: int, end: int, others: bytearray, least: int = 0) -> Iterator[int]:
        """Stop at the start of each field `wanted` of `least` bytes or more, giving its end, and keep the others."""
        while (start := self.file.tell()) < end:
            number, wire = divmod(self._varint(), 8)
            if not number or wire not in (VARINT, FIXED64, LENGTH, FIXED32):
                raise DecodeError
            value = self._varint() if wire in (VARINT, LENGTH) else 0
            stop = self.file.tell() + {VARINT: 0, FIXED64: 8, LENGTH: value, FIXED32: 4}[wire]
            if stop > end:
                raise DecodeError
            self.fields += 1
            if (number, wire) == (wanted, LENGTH) and value >= least:
                yield stop
            else:
                self.kept_bytes += stop - start
                if self.kept_bytes > MAX_GRAPH_BYTES or self.fields > MAX_FIELDS:
                    limits = f"{MAX_FIELDS:,} fields or {MAX_GRAPH_BYTES >> 20} MiB"
                    raise BadInput(f"without its weights, the graph is over the limit of {limits}", self.span)
                self.file.seek(start)
                others += self.file.read(stop - start)
            self.file.seek(stop)

    def _varint(self) -> int:
        value = 0
        for shift in range(0, 70, 7):
            if not (byte := self.file.read(1)):
                break
            value |= (byte[0] & 0x7F) << shift
            if byte[0] < 0x80:
                return value
        raise DecodeError


def _loader(tensor: TensorProto, path: Path, offset: int | None) -> Loader | None:
    if offset is not None:
        return lambda: _from_disk(tensor, path, offset)
    if tensor.data_location == TensorProto.EXTERNAL:
        return _external(tensor, path)
    return _inside(tensor)


def _inside(tensor: TensorProto) -> Loader | None:
    lists = (tensor.float_data, tensor.int32_data, tensor.int64_data, tensor.double_data, tensor.uint64_data)
    holds_values = any(lists) or tensor.string_data or tensor.raw_data
    return (lambda: array_of(tensor)) if holds_values or not prod(tensor.dims) else None


def _external(tensor: TensorProto, path: Path) -> Loader | None:
    """A model must not make us read a file outside its own folder, by a path or through a link."""
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location, offset = entries.get("location", ""), entries.get("offset", "0")
    if not location.isprintable() or not offset.isdecimal() or len(offset) > 18:
        raise BadInput(f"the weight '{tensor.name}' has no valid location and offset", Span(str(path)))
    folder = Path(os.path.realpath(path.parent))
    file = Path(os.path.realpath(folder / location))
    if not file.is_relative_to(folder):
        raise BadInput(
            f"the weight '{tensor.name}' is stored outside the model's folder, in '{location}'", Span(str(path))
        )
    return (lambda: _from_disk(tensor, file, int(offset))) if os.path.isfile(file) else None


def _from_disk(tensor: TensorProto, file: Path, offset: int) -> Array:
    size = ceil_div(prod(tensor.dims) * bits_of(tensor.data_type), 8)
    try:
        with file.open("rb") as stream:
            if offset + size > os.fstat(stream.fileno()).st_size:
                raise BadInput(f"the file ends before the weight '{tensor.name}' does", Span(str(file)))
            stream.seek(offset)
            data = stream.read(size)
    except OSError as error:
        raise unreadable(file, error) from None
    return array_of(onnx.TensorProto(name=tensor.name, dims=tensor.dims, data_type=tensor.data_type, raw_data=data))
