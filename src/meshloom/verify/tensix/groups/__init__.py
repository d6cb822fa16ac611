"""A group's cores together store each of its results once, with the values that its operations give."""

from msgspec.structs import replace

from meshloom.design.access import Affine
from meshloom.design.engines import EngineProgram, laid_over_shards, preloaded
from meshloom.design.program import Loop, Op, When, leaves
from meshloom.design.tensix import Math
from meshloom.design.tensix_groups import (
    CACHE_TILES,
    STORED_EXACT,
    DstSweep,
    FloatImmediate,
    Gather,
    GroupSchedule,
    Hide,
    Scatter,
    cache_of,
    factor_buffers,
)
from meshloom.design.tensix_storage import pages
from meshloom.ir.graph import Graph
from meshloom.ir.precision import Precision
from meshloom.target.tensix import TILE
from meshloom.verify.findings import Findings, Refuted, blaming, require
from meshloom.verify.masks import ASSUMPTION
from meshloom.verify.tensix.blocks import BlockStream, CountedLoops, nest
from meshloom.verify.tensix.cores import Subject, opening
from meshloom.verify.tensix.fidelity import check_fidelity
from meshloom.verify.tensix.groups.blocks import BlockPieces, BlockSpace, TermBlock, TileAxis
from meshloom.verify.tensix.groups.execution import SymbolicEngine, Traded
from meshloom.verify.tensix.groups.in_place import check_slots, check_start
from meshloom.verify.tensix.groups.source import GroupSource
from meshloom.verify.tensix.groups.symbols import FormTable, PointAddress
from meshloom.verify.tensix.groups.transfers import address_of, checked_pitch, flat_address
from meshloom.verify.tiling import RepeatedBox, Stride, miscounted

CoreTransfers = tuple[tuple[Gather | Scatter, CountedLoops], ...]
"""A core's transfers, each with the loops around it."""


def check_group(
    subject: Subject,
    cores: dict[int, dict[str, BlockStream]],
    programs: dict[int, tuple[str, EngineProgram]],
    findings: Findings,
) -> None:
    """By unit, `cores` has each buffer's flow, and `programs` the compute stage's name and program."""
    group = _GroupProof(subject)
    guarded, laid = _check_guards(subject), laid_over_shards(subject.phase)
    early = preloaded(subject.phase)
    proved: dict[tuple[EngineProgram, CoreTransfers], SymbolicEngine] = {}
    maths = {each.units[0]: op for each in subject.phase.stages if isinstance(op := each.program[0], Math)}
    written: dict[str, list[RepeatedBox]] = {name: [] for name in group.source.stored}
    for unit, flows in cores.items():
        name, program = programs[unit]
        with blaming(f"core '{subject.phase.units[unit].name}'"):
            moves, arguments = _moves(flows, group.space)
            if (program, moves) not in proved:
                fed, owed = group.traded(moves)
                group.check_in_place(moves, laid, guarded)
                group.check_preloaded(moves, early, guarded)
            for op in laid.values():
                site = subject.phase.units[unit].site
                require(flows[op.buffer].stage.units == (unit,), f"is sent blocks over its shard in '{op.buffer}'")
                check_start(op, group.tensors[op.window.tensor], group.space.buffers[op.buffer], site, arguments)
        if (program, moves) not in proved:
            with blaming(f"stage '{name}'"):
                proved[program, moves] = group.follow(program, fed, owed)
                findings.steps += proved[program, moves].steps
        with blaming(f"stage '{name}'"):
            _check_places(program, dict(maths[unit].arguments), arguments, proved[program, moves].margins)
        for op, loops in moves:
            if isinstance(op, Scatter):
                written[op.window.tensor].append(_written(op, dict(loops), arguments))
    for name, (address, _) in group.source.stored.items():
        counts = tuple(group.space.count(each) if walk else 1 for each, walk in enumerate(address.walks))
        if wrong := miscounted(written[name], (*counts, 1)):
            raise Refuted(f"block {wrong[0][:-1]} of '{name}' is written {wrong[1]} times")
    findings.prove(
        "values: each element of each result is written once, as its operations give it, with no padding in it"
    )
    findings.assume(
        "float sums are reassociated, and rounded as the matrix unit, the unpacker and the formats round them"
    )
    if early:
        findings.assume("the call before has loaded the first block of each preloaded buffer")
    if any(each.margins for each in proved.values()):
        findings.assume(ASSUMPTION)
    if any(not tensor.precision.is_float for tensor in subject.design.tensors):
        findings.assume(f"no integer in a tensor is past {STORED_EXACT:,}, and no index is outside its table")


def _check_guards(subject: Subject) -> set[str]:
    """All engines leave out the same iterations. Each iteration takes its slots through all their steps, so those that
    remain wait for nothing that they would not have waited for. Gives the counters of the loops that leave out any."""
    known = {f"${each.name}" for each in getattr(subject.design.workload, "scalars", ()) if each.kind == "int"}
    guards: dict[str, tuple[Affine, ...]] = {}

    def walk(program: tuple[Op, ...], names: set[str]) -> None:
        for op in program:
            if isinstance(op, Loop):
                require(guards.setdefault(op.counter, op.guards) == op.guards, "engines leave out different iterations")
                inner = names | {op.counter}
                require(all(inner.issuperset(each.unknowns) for each in op.guards), "a guard uses an unknown name")
                walk(op.body, inner)
            elif isinstance(op, When):
                walk(op.body, names)

    for stage in subject.phase.stages:
        walk(stage.program, known)
    return {counter for counter, each in guards.items() if each}


def _check_places(
    program: EngineProgram, own: dict[str, int], fed: dict[str, int], margins: list[list[Affine]]
) -> None:
    """A compute engine's `own` arguments say which blocks it is fed, and its guards leave out only hidden ones."""
    steps = (step for op in leaves(program.ops) if isinstance(op, DstSweep) for step in op.steps)
    used = {name for step in steps if isinstance(step, Hide) for each in step.origin for name in each.unknowns}
    right = own.items() <= fed.items() and used & fed.keys() <= own.keys()
    require(right, "masks its blocks as if they were another core's")
    for each in margins:
        safe = any(fed.keys() >= set(margin.unknowns) and margin.at(fed) >= 0 for margin in each)
        require(safe, "leaves out a block that no mask hides")


def _moves(flows: dict[str, BlockStream], space: BlockSpace) -> tuple[CoreTransfers, dict[str, int]]:
    """Also the arguments, each of which has one value for all the engines that feed a core or write for it."""
    moves, arguments = [], dict[str, int]()
    for buffer, (_, stream, stage) in sorted(flows.items()):
        op, loops, given = stream.transfer, nest(stream.loops), opening(stage).arguments
        if not isinstance(op, Gather | Scatter) or stream.zeroed or stream.spread:
            raise Refuted(f"moves buffer '{buffer}' as only a product's engine does")
        require(not given.keys() & dict(loops).keys(), "has a counter and an argument of one name")
        for name in {name for each in op.origin for name, _ in each.terms} - dict(loops).keys():
            require(arguments.setdefault(name, given[name]) == given[name], f"is fed blocks of another core's '{name}'")
            require(0 <= given[name] < 2**20, "has an address that wraps")
        if op.cached:
            cache = space.buffers.get(cache_of(opening(stage).processor))
            roomy = cache and (cache.precision, cache.words) == (Precision.Bf16, CACHE_TILES * TILE * TILE)
            require(roomy, "moves single elements with no cache to pass them through")
        moves.append((op, loops))
    return tuple(moves), arguments


def _written(op: Scatter, trip_counts: dict[str, int], arguments: dict[str, int]) -> RepeatedBox:
    """A last axis of one place counts the iterations that go nowhere new."""
    start = tuple(each.at(arguments | dict.fromkeys(trip_counts, 0)) for each in op.origin)
    moves = {name: (step, axis) for axis, each in enumerate(op.origin) for name, step in each.terms}
    repeats = tuple(Stride(*moves.get(name, (0, len(start))), times) for name, times in trip_counts.items())
    return RepeatedBox((*start, 0), (1,) * (len(start) + 1), repeats)


class _GroupProof:
    def __init__(self, subject: Subject) -> None:
        design, schedule = subject.design, subject.phase.schedule
        graph = design.workload
        if not isinstance(graph, Graph) or not isinstance(schedule, GroupSchedule):
            raise Refuted("the design is not that of a group")
        self.subject, self.tensors = subject, design.tensors_by_name
        self._check_tensors(graph)
        self.source = GroupSource(graph, schedule, FormTable())
        buffers = {buffer.name: buffer for buffer in subject.phase.buffers}
        require(
            len(schedule.blocks) == len(self.source.sizes) and min(schedule.blocks, default=0) >= 0,
            "a dimension has no block",
        )
        caches = set(map(cache_of, (0, 1)))
        require(
            not any(caches.intersection(each.buffers) for each in subject.phase.channels), "a cache is also a buffer"
        )
        self.space = BlockSpace(self.source.symbols, self.source.sizes, schedule.blocks, buffers)
        self.coarsest = min([16, *(tensor.precision.bits for tensor in graph.tensors if tensor.precision.is_float)])

    def _check_tensors(self, graph: Graph) -> None:
        target = self.subject.target
        declared = [each for each in graph.tensors if each.role != "temporary"]
        require(len(declared) == len(self.tensors), "the tensors are not those of the group")
        for each in declared:
            own = self.tensors[each.name]
            placed = each if each.paging is not None else replace(each, paging=own.paging, tier=target.dram.tier)
            require(own == placed and own.paging is not None, f"tensor '{each.name}' is not as the group has it")
            fits = own.shard * target.cores >= pages(own) if own.tier == "sram" else not own.shard
            require(fits and own.tier in target.tiers, f"tensor '{each.name}' has no place for all its pages")

    def traded(self, moves: CoreTransfers) -> tuple[dict[str, Traded], dict[str, Traded]]:
        """What the compute engine is fed, and what it owes."""
        symbols, sizes, fed, owed = self.space.symbols, self.space.sizes, {}, {}
        reads: list[tuple[PointAddress, object, CountedLoops]] = []
        writes = []
        for op, loops in moves:
            tensor = self.tensors[op.window.tensor] if op.window.tensor else None
            address = address_of(op, tensor, self.space.buffers[op.buffer], sizes, self.subject.target)
            if isinstance(op, Scatter):
                stored = self.source.stored.get(address.tensor)
                require(stored and stored[0] == address, f"writes other elements of '{address.tensor}' than the source")
                owed[op.buffer] = Traded(self._block(op, self.source.stored[address.tensor][1], address.moving), loops)
                writes.append((address, op.origin, loops))
                continue
            lookup = op.lookup and (flat_address(op.lookup.window, sizes), op.lookup.stride, op.lookup.limit)
            require(not lookup or self.tensors[lookup[0].tensor].paging == (), "takes tiles for a table of indexes")
            whole = not lookup or all(op.window.shape[each] == sizes[each] for each in lookup[0].moving)
            require(whole, f"has a window of '{address.tensor}' cut short")
            term = symbols.form("read", (address, op.fill if address.borders else FloatImmediate(), op.byte, lookup))
            fed[op.buffer] = Traded(
                self._block(op, term, address.moving | (lookup[0].moving if lookup else set())), loops
            )
            reads += [
                (address, None if lookup else op.origin, loops),
                *([(lookup[0], None, loops)] if lookup else []),
            ]
        for read in reads:
            changed = any(
                read[0].tensor == own.tensor and not (read[1] is not None and read[0].is_apart(own))
                for own, *_ in writes
            )
            require(not changed or writes == [read], f"races with the writes to '{read[0].tensor}' as it reads it")
        return fed, owed

    def check_in_place(self, moves: CoreTransfers, laid: dict[str, Gather | Scatter], guarded: set[str]) -> None:
        """The host lays a buffer over a shard on all cores or on none. Nothing orders the compute engine's own reads
        and writes of a shard, so the tensor must not be both read and written."""
        alike = laid == {op.buffer: op for op, _ in moves if op.in_place}
        require(alike, "does not lay the same buffers over its shards as the first core does")
        for op, loops in (move for move in moves if move[0].in_place):
            check_slots(op, loops, self.tensors.get(name := op.window.tensor), self.space.buffers[op.buffer])
            require(guarded.isdisjoint(dict(loops)), f"leaves out blocks of '{name}', and so loses its place")
            ways = {type(other) for other, _ in moves if other.window.tensor == name}
            require(len(ways) == 1, f"reads and writes its shard of '{name}' in place")

    def check_preloaded(self, moves: CoreTransfers, early: dict[str, Gather], guarded: set[str]) -> None:
        """A block that is preloaded is the first of its buffer, which lies in the arena on all cores."""
        own = {op.buffer: (op, loops) for op, loops in moves if isinstance(op, Gather) and op.preloaded}
        require(own.keys() == early.keys(), "has other preloaded buffers than the first core")
        for op, loops in own.values():
            name, schedule = op.window.tensor, self.subject.phase.schedule
            assert isinstance(schedule, GroupSchedule)
            plain = op.grain == "tiles" and not op.in_place and not self.tensors[name].shard
            require(
                plain and name not in schedule.banked, f"has '{name}' preloaded, which is not tiles spread over DRAM"
            )
            require(guarded.isdisjoint(dict(loops)), f"may leave out the block of '{name}' that is preloaded")

    def _whole(self, op: Gather | Scatter) -> tuple[Gather | Scatter, BlockPieces | None]:
        """For a gather of a piece of a block, that of the whole block, and which piece it is."""
        slot = self.space.shape(op.buffer)
        for axis, (dimension, side) in enumerate(
            zip((op.rows, op.columns), op.block(slot) if op.pitch else slot, strict=True)
        ):
            if isinstance(op, Gather) and op.grain != "elements" and not op.in_place and dimension is not None and side:
                origin, (count, rest) = op.origin[dimension], divmod(self.space.blocks[dimension], side)
                if count > 1 and not rest and 0 <= origin.const < count and not any(n % count for _, n in origin.terms):
                    whole = Affine(0, tuple((name, step // count) for name, step in origin.terms))
                    origins = tuple(whole if n == dimension else each for n, each in enumerate(op.origin))
                    return replace(op, origin=origins), BlockPieces(axis, count, range(origin.const, origin.const + 1))
        return op, None

    def _block(self, op: Gather | Scatter, term: int, moving: set[int]) -> TermBlock:
        op, pieces = self._whole(op)
        blocks, used = self.space.blocks, [name for each in op.origin for name, _ in each.terms]
        plain = all(each.const == 0 and all(0 < step < 2**10 for _, step in each.terms) for each in op.origin)
        require(plain and len(set(used)) == len(used), f"moves buffer '{op.buffer}' from a place that is no block's")
        still = (each for n, each in enumerate(op.origin) if n not in moving)
        require(
            len(op.origin) == len(blocks) and all(each == Affine() for each in still),
            "moves along a dimension that it lacks",
        )
        tiled = sorted(each for each in (op.rows, op.columns) if each is not None)
        require(
            tiled == sorted(each for each in moving if blocks[each]),
            f"has other dimensions in the tiles of '{op.buffer}' than are tiled",
        )
        shape = [1 if each is None else blocks[each] for each in (op.rows, op.columns)]
        if pieces:
            shape[pieces.axis] //= pieces.number
        plane, pitch = (op.plane, checked_pitch(op, shape[1] * TILE)) if op.plane else (shape[1] * TILE,) * 2
        slot = [shape[0], shape[1] * pitch // plane]
        require([*self.space.shape(op.buffer)] == slot, f"has a slot of buffer '{op.buffer}' that is not one block")
        frame: tuple[TileAxis, TileAxis] = (
            "first" if op.rows is None else op.rows,
            "first" if op.columns is None else op.columns,
        )
        return TermBlock(
            term, {each: op.origin[each] for each in moving}, frame, flat=plane * (op.grain == "runs"), pieces=pieces
        )

    def follow(self, program: EngineProgram, fed: dict[str, Traded], owed: dict[str, Traded]) -> SymbolicEngine:
        math, target, asked = program.ops[0], self.subject.target, self.subject.design.options.fidelity
        assert isinstance(math, Math)
        require(math.accumulator is Precision.Fp32, f"works in {math.accumulator}, and not in fp32")
        sweeps = [op for op in leaves(program.ops) if isinstance(op, DstSweep)]
        for pair in (pair for sweep in sweeps for pair in factor_buffers(sweep)):
            formats = [self.space.buffers[each].precision for each in pair]
            require(max(each.bits for each in formats) <= 16, "multiplies fp32, which the matrix unit cuts short")
            if asked:
                require(math.fidelity == asked, f"multiplies at {math.fidelity}, not the {asked} asked for")
            else:
                check_fidelity(math, formats[0], formats[1], target)
        return SymbolicEngine(self.space, program, fed, owed, target.dst_tiles(math.accumulator), self.coarsest)
