"""What stays the same while a function's schedule is searched."""

from collections.abc import Mapping
from typing import Any

from meshloom.analysis import variables
from meshloom.analysis.trip_counts import TripCounter
from meshloom.analysis.width import integer_width
from meshloom.errors import BadInput, Refused, suggest
from meshloom.ir import walk
from meshloom.ir.function import Function
from meshloom.ir.precision import Precision
from meshloom.ir.workload import Options
from meshloom.mapping.lowering.lower import Lowering
from meshloom.mapping.rdu.capacity import check_dram, check_spread
from meshloom.mapping.rdu.home_sites import in_its_tier, with_sites
from meshloom.target.rdu import Rdu


class CellsProblem:
    def __init__(
        self,
        function: Function,
        target: Rdu,
        options: Options,
        args: Mapping[str, Any],
        source: "CellsProblem | None" = None,
    ) -> None:
        """A transformed function is given the problem of its `source`."""
        self.function, self.target, self.options = function, target, options
        self.arrays = {array.name: array for array in function.arrays}
        self.lowering = Lowering(function, variables.sizing(function))
        self.forms = self.lowering.values.forms
        self.tile = options.tile or ((options.tile_k,) if options.tile_k else None)
        self.accumulates = bool(function.arrays) or not options.as_written
        """Otherwise every carry goes round its unit."""
        self.trip_counts: TripCounter = TripCounter(function, args, source.trip_counts if source else None)
        self.halo_slots = 2 if function.is_fused else 1
        """The most tiles that a line buffer's halo is as long as. A network's images have few rows to share out."""
        self.width = 32 if source and self._keeps_32_bits(source) else self._width()
        self.lanes = target.lanes(Precision(f"int{self.width}"))
        self.tensors = {
            array.name: in_its_tier(variables.as_tensor(function, array), target, options) for array in function.arrays
        }
        self._check()
        self.homes = with_sites(options, self.tensors.values(), target)
        """The options, with sites for each array in SRAM."""

    def _keeps_32_bits(self, source: "CellsProblem") -> bool:
        """A scan keeps its integers in 64 bits. No other step needs more than the source did."""
        added = (each for each in self.function.arrays if each not in source.function.arrays)
        return source.width == 32 and not any(each.precision is Precision.Int64 for each in added)

    def _width(self) -> int:
        """32 bits that cannot be shown to do are still taken where the target, or --lanes, leaves no room for 64."""
        if integer_width(self.function) == 32 or Precision.Int64 not in self.target.precisions:
            return 32
        if (self.options.lanes or 1) <= self.target.lanes(Precision.Int64):
            return 64
        wide = any(array.precision is Precision.Int64 for array in self.function.arrays)
        return 64 if wide or (self.trip_counts.observed and self.trip_counts.observed.bits > 32) else 32

    def seen(self, array: str) -> bool:
        return variables.is_seen(self.function, self.arrays[array])

    def _check(self) -> None:
        """Refuses what no schedule could mend."""
        options, target, name = self.options, self.target, self.function.name
        for array in options.tier:
            if array not in self.arrays:
                raise BadInput(f"{name} has no array '{array}'; {suggest(array, self.arrays)}", field="tier")
        check_spread(options, target, f"{self.width}-bit", self.lanes)
        check_dram(name, self.tensors.values(), target)

    def refuse_idle_options(self) -> None:
        """Refuses the options that mean nothing for a function that is not a matrix product."""
        options, name = self.options, self.function.name
        if options.dataflow:
            raise Refused(f"--dataflow is for a matrix product, and {name} is not one")
        if not walk.loops(self.function.body) and (self.tile or max(options.par or 1, options.lanes or 1) > 1):
            raise Refused(f"--tile, --par and --lanes are for a loop, and {name} has none")
        if options.tile and options.tile_k:
            raise Refused(f"--tile and --tile-k both give the chunk of {name}'s loop: give one")
