"""Maps layers onto one target, and equal layers once."""

from collections.abc import Iterable
from math import inf
from typing import NamedTuple

import msgspec

from meshloom.errors import MeshloomError, Refused
from meshloom.ir.network import Layer
from meshloom.ir.workload import Options
from meshloom.network import pool
from meshloom.pipeline import Result, compile_workload
from meshloom.target.families import AnyTarget


class Step(NamedTuple):
    """A layer, and the options to map it with."""

    layer: Layer
    options: Options

    @property
    def key(self) -> bytes:
        return msgspec.msgpack.encode((self.layer.workload, self.options))


class Mapped(NamedTuple):
    """`result` is None for a layer that is only costed."""

    layer: Layer
    result: Result | None


class Mapper:
    def __init__(self, target: AnyTarget) -> None:
        self.target = target
        self._done: dict[bytes, Result | MeshloomError] = {}

    def prepare(self, steps: Iterable[Step]) -> None:
        """Maps several at once, on all cores."""
        fresh = {key: step for step in steps if (key := step.key) not in self._done}
        self._done.update(pool.finishing(lambda key: (key, _attempt(self.target, fresh[key])), list(fresh)))

    def fitting(self, step: Step) -> Result | None:
        """None if the target refuses it. Any other error names the layer."""
        return None if isinstance(self._outcome(step), Refused) else self.required(step)

    def cycles(self, steps: Iterable[Step]) -> float:
        """Infinite if the target refuses one of them."""
        return sum(result.row.modeled_cycles if result else inf for result in map(self.fitting, steps))

    def required(self, step: Step) -> Result:
        result = self._outcome(step)
        if isinstance(result, MeshloomError):
            raise in_layer(step.layer, result)
        return result

    def _outcome(self, step: Step) -> Result | MeshloomError:
        if (key := step.key) not in self._done:
            self._done[key] = _attempt(self.target, step)
        return self._done[key]


def in_layer(layer: Layer, error: MeshloomError) -> MeshloomError:
    return error.within(layer.name)


def _attempt(target: AnyTarget, step: Step) -> Result | MeshloomError:
    try:
        return compile_workload(step.layer.workload, target, step.options)
    except MeshloomError as error:
        return error
