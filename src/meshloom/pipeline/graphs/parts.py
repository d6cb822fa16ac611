"""Maps callees onto one target, and equal requests once."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from math import inf
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from meshloom.cost.estimate import Estimate
from meshloom.cost.objective import Objective
from meshloom.design.design import Design
from meshloom.design.seal import sealed
from meshloom.errors import MeshloomError, Refused
from meshloom.ir.collective import Collective
from meshloom.ir.graph import Call
from meshloom.ir.workload import Options
from meshloom.pipeline import families, pool
from meshloom.pipeline.objective import preferred
from meshloom.pipeline.request import checked
from meshloom.target.families import AnyTarget


class PartRequest(NamedTuple):
    """A call, and the options to map its callee with."""

    call: Call
    options: Options

    @property
    def key(self) -> bytes:
        return msgspec.msgpack.encode((self.call.callee, self.options))


def with_share(request: PartRequest, share: float) -> PartRequest:
    return PartRequest(request.call, replace(request.options, share=float(share)))


class MappedPart(NamedTuple):
    design: Design
    estimate: Estimate


class PartMapper:
    """`args` are the values, by tensor or scalar, that count the iterations of loops which depend on data."""

    def __init__(self, target: AnyTarget, args: Mapping[str, Any]) -> None:
        self.target, self.args = target, args
        self._done: dict[bytes, MappedPart | MeshloomError] = {}
        self._unplaced: dict[bytes, float | None] = {}
        self._costs: dict[bytes, float] = {}

    def prepare(self, requests: Iterable[PartRequest]) -> None:
        """Maps several at once, on all cores."""
        fresh = {key: request for request in requests if (key := request.key) not in self._done}
        self._done.update(pool.finishing(lambda key: (key, self._attempt(fresh[key])), list(fresh)))

    def refusal(self, request: PartRequest) -> Refused | None:
        outcome = self._outcome(request)
        return outcome if isinstance(outcome, Refused) else None

    def cost(self, requests: Iterable[PartRequest]) -> float:
        """What their options minimise, in cycles. It is infinite if the target refuses one of them."""
        return sum(inf if self.refusal(each) else self._cost_of(each) for each in requests)

    def _cost_of(self, request: PartRequest) -> float:
        if (key := request.key) not in self._costs:
            self._costs[key] = Objective(self.target, request.options.minimize).of(*self.required(request))
        return self._costs[key]

    def hoped_cycles(self, request: PartRequest) -> float:
        """Those of its best schedule, which routing may yet rule out; or of its design, if that came first. Asking
        again gives the same answer, so graphs with equal calls make equal choices."""
        if (key := request.key) not in self._done and key not in self._unplaced:
            self._unplaced[key] = None
            if not isinstance(callee := request.call.callee, Collective) and request.options.minimize == "time":
                with suppress(MeshloomError):
                    work = checked(callee, self.target, request.options)
                    self._unplaced[key] = families.family(self.target).unplaced_cycles(work, request.options)
        return self._unplaced.get(key) or self.cost([request])

    def required(self, request: PartRequest) -> MappedPart:
        """An error that has no line names the call."""
        outcome = self._outcome(request)
        if isinstance(outcome, MeshloomError):
            raise outcome.located(request.call.name)
        return outcome

    def _outcome(self, request: PartRequest) -> MappedPart | MeshloomError:
        if (key := request.key) not in self._done:
            self._done[key] = self._attempt(request)
        return self._done[key]

    def _attempt(self, request: PartRequest) -> MappedPart | MeshloomError:
        call, options = request
        names = {scalar.name: scalar.name for scalar in getattr(call.callee, "scalars", ())} | call.writes | call.reads
        args = {own: self.args[name] for own, name in names.items() if name in self.args}
        if isinstance(call.callee, Collective):
            from meshloom.mapping.collectives import map_collective

            design = map_collective(call.callee, self.target, options)
            return MappedPart(design, families.estimate(design))
        if not isinstance(call.callee, families.family(self.target).takes):
            return Refused(f"{self.target.name} has no design for this work", ["Workload(Loop)"])
        try:
            callee, chip = checked(call.callee, self.target, options), families.family(self.target)
            design = preferred(lambda chosen: chip.map(callee, chosen, args), options)
            return MappedPart(sealed(design), families.estimate(design))
        except MeshloomError as error:
            return error
