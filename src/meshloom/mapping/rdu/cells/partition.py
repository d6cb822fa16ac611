"""Cuts the cells of a nest over compute units, within their stages, registers and ports."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import cached_property
from heapq import heapify, heappop, heappush
from itertools import groupby, pairwise

from meshloom.design.cells import ACCUMULATING
from meshloom.errors import exhausted
from meshloom.ir.rounding import tree_levels
from meshloom.mapping.lowering.linear import Forms
from meshloom.mapping.lowering.nest import Assertion, Item, NestCarry, NestLoop, NestValue, Put, around, loops
from meshloom.mapping.lowering.order import CELL_FREE, Ordered, Relayed
from meshloom.target.rdu import Rdu

EVERYWHERE = frozenset({"const", "argument", "index"})
"""Values that every unit has without a net."""

StagedItem = NestValue | Assertion
"""What takes stages of a compute unit."""


def is_work(item: Item) -> bool:
    return isinstance(item, Assertion) or (
        isinstance(item, NestValue) and item.op != "load" and item.op not in CELL_FREE
    )


def copied(value: NestValue, scope: NestLoop | None, relay: str | None = None) -> NestValue:
    """A cell in `scope` that copies the value, on the `relay` of that name if there is one."""
    span = scope.span if scope and not relay else value.span
    return NestValue("copy", (value,), value.kind, span, scope, relay, value.carries)


def give_carries_cells(body: list[Item], sparing: bool) -> None:
    """A carry lives on the unit that computes its next value, so each needs a cell of its own in its loop. One
    that may have too many inputs to take the first value too gets a copy, unless they are `sparing`."""
    for loop in loops(body):
        taken = set()
        for carry in loop.carries:
            update = carry.next
            crowded = len(update.args) > 1 and carry.value not in update.args and carry.init.scope is not None
            if not is_work(update) or update.scope is not loop or update in taken or (crowded and not sparing):
                carry.next = copied(update, loop)
            taken.add(carry.next)


def is_relayed(item: Item) -> bool:
    return isinstance(item, NestValue) and item.op == "copy" and item.detail is not None


class Partition:
    """One stage's cells in `groups`, a compute unit each. `steps` is the order of the text.

    `lanes` is by loop number. Each unit keeps scalar inputs for its sequencers.
    """

    def __init__(
        self,
        body: list[Item],
        outputs: list[NestValue],
        forms: Forms,
        lanes: Mapping[int, int],
        target: Rdu,
        accumulate: bool,
        relayed: Relayed | None = None,
    ) -> None:
        self.body, self.forms, self.lanes, self.target = body, forms, lanes, target
        self.order = Ordered(body, outputs, forms, fuse=True, relayed=relayed)
        self.steps = self.order.steps
        self.carries = {carry.next: carry for loop in loops(body) for carry in loop.carries}
        self.accumulators = {carry for carry in self.carries.values() if accumulate and self._accumulates(carry)}
        self.scopes = {item: scope for scope, items in self.steps.items() for item in items}
        self.groups: list[list[StagedItem]] = []
        self.stage: dict[StagedItem, int] = {}
        self.nets: dict[NestValue, object] = {}
        """Loads with the same entry reach a unit on one input."""
        self._lanes_of: dict[NestValue, int] = {}
        self._readers: dict[NestValue, list[Item]] = defaultdict(list)
        for item in self.scopes:
            for value in self.reads(item):
                self._readers[value].append(item)

    def cut(self) -> "Partition":
        for scope, items in self.steps.items():
            steps: list[Item] = []
            for is_loop, alike in groupby(items, lambda item: isinstance(item, NestLoop)):
                run = list(alike)
                steps += run if is_loop else self._cut_run(run, scope)
            self.steps[scope] = steps
        relays: dict[str, list[StagedItem]] = defaultdict(list)
        for item in self.scopes:
            if isinstance(item, NestValue) and is_relayed(item):
                self.stage[item] = len(relays[item.detail])
                relays[item.detail].append(item)
        self.groups += relays.values()
        return self

    @cached_property
    def _spare(self) -> int:
        return max((len(self._steering(loop)) for loop in loops(self.body)), default=0)

    @cached_property
    def steered(self) -> list[list[NestLoop]]:
        """The loops whose bounds come from data, in groups that fit the inputs of one sequencer."""
        groups: list[list[NestLoop]] = []
        for loop in filter(self.reads, loops(self.body)):
            together = [*groups[-1], loop] if groups else [loop]
            outside = {outer for each in together for outer in around(each)}
            followed = sum(not outside.isdisjoint(group) for group in groups[:-1])
            read = {value for each in together for value in self.reads(each)}
            if groups and len(read) + followed <= self.target.pcu.scalar_in:
                groups[-1] = together
            else:
                groups.append([loop])
        return groups

    def _steering(self, loop: NestLoop) -> list[list[NestLoop]]:
        return [group for group in self.steered if set(group).intersection(around(loop))]

    def _accumulates(self, carry: NestCarry) -> bool:
        op, args = self.order.operation(carry.next)
        own = args[-1:] if op.endswith("mac") else args
        return op in ACCUMULATING and carry.value in own and self.order.uses[carry.value] == 1

    def reads(self, item: Item) -> list[NestValue]:
        """What the item's unit takes in for it, with the start of a carry that it updates."""
        carry = self.carries.get(item) if isinstance(item, NestValue) else None
        found = [*self.order.reads(item), *([carry.init] if carry else [])]
        found += [item.again] if isinstance(item, NestLoop) and item.again else []
        return [value for value in found if value.op not in EVERYWHERE]

    def laned(self, scope: NestLoop | None) -> NestLoop | None:
        """The loop, at or outside `scope`, that has lanes."""
        return next((loop for loop in around(scope) if self.lanes.get(loop.number, 1) > 1), None)

    def lanes_of(self, value: NestValue) -> int:
        if value not in self._lanes_of:
            loop = self.laned(value.detail.loop if value.op == "final" else value.scope)
            passed = self.order.reads(value) if not loop and is_work(value) and value.op != "fold" else ()
            self._lanes_of[value] = self.lanes[loop.number] if loop else max(map(self.lanes_of, passed), default=1)
        return self._lanes_of[value]

    def is_paired(self, group: list[StagedItem]) -> bool:
        """Whether it has more lanes than one unit."""
        return any(self._overflows(work if isinstance(work, NestValue) else work.condition) for work in group)

    def _overflows(self, value: NestValue) -> bool:
        return self.lanes_of(value) > self.target.pcu.lanes

    def network(self, value: NestValue, reader: Item) -> str:
        """Operands stream on the vector network. The scalar one takes single words that steer, or are held."""
        if self.lanes_of(value) > 1 or (
            isinstance(reader, Put) and self.order.delivered(reader, reader.value) is value
        ):
            return "vector"
        streams = value.op not in CELL_FREE and value.scope is self.scopes[reader] and value.scope is not None
        return "vector" if streams and is_work(reader) else "scalar"

    def stages(self, work: StagedItem) -> int:
        if isinstance(work, Assertion) or work.op == "copy":
            return 1
        if work.op == "fold":
            op, lanes = work.detail
            return tree_levels(lanes) * (1 if op == "pick" else self.target.latency(op))
        return self.target.latency(self.order.operation(work)[0])

    def _cut_run(self, run: list[Item], scope: NestLoop | None) -> list[Item]:
        """Fills units in order. The cells of the loop's recurrences go to one unit if they can."""
        cycle = self._recurrent(run, scope)
        ordered = list(self._ranked(run, cycle))
        at = 0
        while at < len(ordered):
            if not is_work(ordered[at]) or is_relayed(ordered[at]):
                at += 1
                continue
            group = self._longest_group(ordered[at:], cycle)
            self._place(group)
            at = ordered.index(group[-1]) + 1
        return ordered

    def _place(self, group: list[StagedItem]) -> None:
        self.groups.append(group)
        stage = 0
        for work in group:
            self.stage[work], stage = stage, stage + self.stages(work)

    def _recurrent(self, run: list[Item], scope: NestLoop | None) -> set[Item]:
        """What lies between the loop's carries and their next values."""
        carries = set(scope.carries if scope else ()) - self.accumulators
        wanted = {carry.next for carry in carries}
        found: set[Item] = set()
        for item in reversed(run):
            if isinstance(item, NestValue) and item in wanted and item.carries & carries:
                found.add(item)
                wanted.update(self.order.reads(item))
        return found

    def _ranked(self, run: list[Item], cycle: set[Item]) -> Iterator[Item]:
        """The run with what feeds the recurrences first, then those, then the rest. Effects keep their order."""
        place = {item: number for number, item in enumerate(run)}
        needs: dict[Item, set[Item]] = {
            item: {value for value in self.order.reads(item) if value in place} for item in run
        }
        effects = [item for item in run if self.order.is_effect(item)]
        for before, after in pairwise(effects):
            needs[after].add(before)
        rank = dict.fromkeys(cycle, 1)
        unlocks: dict[Item, list[Item]] = defaultdict(list)
        for item in run:
            rank.setdefault(item, 2 if any(rank[each] for each in needs[item]) else 0)
            for each in needs[item]:
                unlocks[each].append(item)
        ready = [(rank[item], place[item]) for item in run if not needs[item]]
        heapify(ready)
        while ready:
            yield (item := run[heappop(ready)[1]])
            for later in unlocks[item]:
                needs[later].remove(item)
                if not needs[later]:
                    heappush(ready, (rank[later], place[later]))

    def _longest_group(self, items: list[Item], cycle: set[Item]) -> list[StagedItem]:
        """The most cells from the front that fit one unit, which cannot wait for a load that it feeds."""
        limit = self.target.pcu.stages
        taken: list[StagedItem] = []
        downstream: set[Item] = set()
        for item in items:
            read = self.order.reads(item)
            if isinstance(item, NestValue | Assertion) and is_work(item) and not is_relayed(item):
                if downstream.intersection(read) or sum(map(self.stages, [*taken, item])) > limit:
                    break
                taken.append(item)
                continue
            follows = bool(downstream) and self.order.is_effect(item)
            if follows or any(value in taken or value in downstream for value in read):
                downstream.add(item)
        if not taken:
            assert isinstance(items[0], NestValue)
            raise exhausted(f"the operation at {items[0].span}", "PCU stages", self.stages(items[0]), limit)
        whole = [
            item
            for item in items
            if item in cycle and isinstance(item, NestValue) and is_work(item) and not is_relayed(item)
        ]
        keep_whole = bool(whole) and sum(map(self.stages, whole)) <= limit and taken[0] not in cycle
        for size in range(len(taken), 1, -1):
            group = taken[:size]
            splits = keep_whole and whole[0] in group and whole[-1] not in group
            if not splits and self._fits(group):
                return group
        return taken[:1]

    def _fits(self, group: list[StagedItem]) -> bool:
        pcu = self.target.pcu
        carries = [self.carries[work] for work in group if isinstance(work, NestValue) and work in self.carries]
        made = [*(work for work in group if isinstance(work, NestValue)), *(carry.value for carry in carries)]
        inputs = {
            (value, self.network(value, work)) for work in group for value in self.reads(work) if value not in made
        }
        vectors = [value for value, network in inputs if network == "vector"]
        if not self.is_paired(group):
            vectors += filter(self._overflows, list(vectors))
        elif any(isinstance(work, NestValue) and work.op == "fold" for work in group):
            return False
        # The token of another stage comes in beside its value.
        scalars = sum(1 + (value.op == "instance") for value, network in inputs if network == "scalar")
        outside = {value: [each for each in self._readers[value] if each not in group] for value in made}
        sent = sum(any(self.network(value, each) == "vector" for each in readers) for value, readers in outside.items())
        ports = len(vectors) - len(shared := [self.nets[x] for x in vectors if x in self.nets]) + len(set(shared))
        if ports > pcu.vector_in or scalars > pcu.scalar_in - self._spare or sent > pcu.vector_out:
            return False
        for size in range(1, len(group) + 1):
            later = {value for work in group[size:] for value in self.reads(work)}
            leaves = [work for work in group[:size] if isinstance(work, NestValue) and work not in self.carries]
            live = sum(value in later or bool(outside[value]) or not self._readers[value] for value in leaves)
            if live + sum(value in later for value in vectors) + len(carries) > pcu.registers:
                return False
        return True
