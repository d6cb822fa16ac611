"""Maps layers onto one target, and equal layers once."""

from collections.abc import Iterable
from typing import NamedTuple

import msgspec

from meshloom.errors import MeshloomError, Refused
from meshloom.ir.network import Layer
from meshloom.ir.workload import Options, Workload
from meshloom.network import pool
from meshloom.pipeline import Result, compile_workload
from meshloom.target.families import AnyTarget


class Request(NamedTuple):
    workload: Workload
    options: Options


class Mapped(NamedTuple):
    """`result` is None for a layer that is only costed."""

    layer: Layer
    result: Result | None


class Mapper:
    def __init__(self, target: AnyTarget) -> None:
        self.target = target
        self._done: dict[bytes, Result | MeshloomError] = {}

    def prepare(self, requests: Iterable[Request]) -> None:
        """Maps several at once, on all cores."""
        fresh = {key: request for request in requests if (key := msgspec.msgpack.encode(request)) not in self._done}
        self._done.update(pool.finishing(lambda key: (key, _attempt(self.target, fresh[key])), list(fresh)))

    def attempt(self, request: Request) -> Result | MeshloomError:
        self.prepare([request])
        return self._done[msgspec.msgpack.encode(request)]

    def fitting(self, layer: Layer, options: Options) -> Result | None:
        """None if the target refuses it. Any other error names the layer."""
        result = self.attempt(Request(layer.workload, options))
        return None if isinstance(result, Refused) else self.required(layer, options)

    def required(self, layer: Layer, options: Options) -> Result:
        result = self.attempt(Request(layer.workload, options))
        if isinstance(result, MeshloomError):
            raise in_layer(layer, result)
        return result


def in_layer(layer: Layer, error: MeshloomError) -> MeshloomError:
    error.message = f"layer '{layer.name}': {error.message}"
    error.args = (error.message,)
    error.details["layer"] = layer.name
    return error


def _attempt(target: AnyTarget, request: Request) -> Result | MeshloomError:
    try:
        return compile_workload(request.workload, target, request.options)
    except MeshloomError as error:
        return error
