"""Keeps tensors in memory units between the calls that write and read them, where that is no slower.

A buffer that keeps its units keeps its contents. So a tensor is given sites, the calls that use it are pinned to them,
and the calls in between are kept off them. A roofline chooses what to try, and the calls' own designs decide.
"""

from collections import defaultdict
from collections.abc import Container, Iterator, Mapping, Sequence
from itertools import count
from math import ceil, inf, sqrt
from typing import NamedTuple

from msgspec.structs import replace

from meshloom.cost.group_roofline import GroupRoofline
from meshloom.cost.matmul.homes import share_evenly
from meshloom.cost.objective import TRAFFIC_WEIGHT
from meshloom.errors import exhausted
from meshloom.ir.collective import Collective
from meshloom.ir.graph import Call, Graph
from meshloom.ir.tensor import Tensor
from meshloom.mapping.rdu.home_sites import WIDE, HomeSites, central_memories
from meshloom.pipeline.graphs.parts import PartMapper, PartRequest
from meshloom.pipeline.graphs.tiers import lifetimes
from meshloom.target.rdu import Rdu

SRAM_SHARE = 0.5
"""The most of the chip's memory units that hold activations at one time."""
STREAM_SHARE = 1 / 16
"""The most of them that a tensor takes just to have more streams; twice that if several can leave each."""
RENT = 0.05
"""A share of the memory units costs the calls that go without it at least so much of that share of their time."""
IDLE_RENT = 0.2
"""The same for a wide home in the calls that do not use it, since its units lie where they want their buffers."""
FEW_UNITS, SPARE_ROOM = 128, 1 / 32
"""With so few memory units, those of an idle home keep that share free, and take other calls' buffers too."""
IDLE_BLAME = 0.1
"""Each of those units then counts for so little of a call's loss."""
HOPE = 2
"""A roofline counts the traffic that a home spares so many times over, since it sees none of its stalls."""
CAREFUL_ROUNDS = 3
"""In so many rounds only the homes that lose most are given up, since the others may gain without them."""
HOME_GAIN = 0.002
"""The share of its calls' cost that a home must promise to save, to be worth their schedules."""
NARROWED = 1.02
"""A design that is so much slower than its schedule did not route at first, and may not without its homes either."""
JOIN_GAIN = 1.03
"""What joining groups must promise, over keeping their tensors in homes, to be worth a design."""
TRUST = 0.75
"""In configurations: a call so near its bound in DRAM need not be tried there. In a shared phase it saves one."""
SURE_STREAMS = 4
"""Those homes are taken to have so many streams if each needs a unit to itself, since more may not route."""


class Home(NamedTuple):
    """A tensor in so many memory `units` during the calls of `span`. `operands` has its name in each that uses it,
    and `spared` is the DRAM's cycles for it in all of those. If it `occupies` so many bytes of each unit, the products
    in between may use the rest."""

    tensor: str
    operands: dict[int, str]
    span: range
    units: int
    sites: tuple[int, ...] = ()
    occupies: int = 0
    spared: float = 0


def resident(
    graph: Graph,
    groups: Sequence[Call],
    plain: Sequence[PartRequest],
    target: Rdu,
    mapper: PartMapper,
    homeless: Container[int],
    phases: Sequence[range] = (),
) -> list[PartRequest]:
    """The requests with sites for each tensor that they want on chip, and for each other that pays and that no call
    of `homeless` uses. `graph` has their calls, and `groups` the fused groups that those run. The calls of each of
    the `phases` are meant to lie side by side."""
    reserved = {site for each in plain for site in each.options.reserved}
    siting = HomeSites(target, _most_streams(target))
    free, asked, candidates = set(central_memories(target)) - reserved, list[Home](), []
    roles = {tensor.name: tensor.role for tensor in graph.tensors}
    for home in _possible_homes(graph, plain, target):
        number, operand = next(iter(home.operands.items()))
        tier, sites = plain[number].options.tier.get(operand), plain[number].options.sites.get(operand)
        if tier == "sram" and len(plain) > 1:
            if not sites and home.units > len(free):
                raise exhausted(f"{home.tensor} in SRAM", "PMUs", home.units, len(free))
            asked.append(home._replace(sites=sites or siting.among(free, home.units)))
            free -= set(asked[-1].sites)
        elif not tier and roles[home.tensor] == "temporary" and len(home.operands) > 1:
            unwilling = (at in homeless or isinstance(plain[at].call.callee, Collective) for at in home.operands)
            candidates += [home] * (not any(unwilling))
    plain, room = _keeping(plain, asked), max(0, len(free) - int((1 - SRAM_SHARE) * target.pmus))
    callees = {id(call.callee): call.callee for call in groups if isinstance(call.callee, Graph)}
    known = {key: GroupRoofline(group, target) for key, group in callees.items()} if candidates else {}
    rooflines = [known.get(id(call.callee)) for call in groups]
    shares = [each.options.share for each in plain]
    promising = _promising(candidates, graph.tensors_by_name, groups, rooflines, shares, room, target)
    homes = list(_sited(promising, groups, free, siting, phases))
    pipelines = {number for number, each in enumerate(rooflines) if each and each.is_pipeline}
    return _paying(homes, plain, [each.least if each else 0 for each in rooflines], pipelines, mapper, phases)


def joining_may_pay(together: Graph, apart: Sequence[Graph], target: Rdu) -> bool:
    """Whether the roofline of groups in one phase beats theirs one after another, with their activations in homes."""

    def best(group: Graph) -> float:
        room, kept = SRAM_SHARE * target.sram_bytes, list[str]()
        for tensor in sorted(group.tensors, key=lambda each: each.size):
            if tensor.role != "temporary" and not tensor.weight and tensor.bytes <= room:
                room, kept = room - tensor.bytes, [*kept, tensor.name]
        streams = _most_streams(target) if target.has_ported_memories else min(SURE_STREAMS, _most_streams(target))
        return min(map(GroupRoofline(group, target).cycles, ({}, dict.fromkeys(kept, streams))))

    handed = sum(tensor.bytes for tensor in apart[0].tensors if tensor.goes_out)
    if sum(bool(each.combiner) for each in together.operations) < 2 and handed <= SRAM_SHARE * target.sram_bytes:
        return False  # element-wise work before a lone product is not worth the product's better schedules
    alone = sum(map(best, apart)) + (len(apart) - 1) * target.reconfigure_cycles
    roofline = GroupRoofline(together, target)
    if not target.has_ported_memories:
        return JOIN_GAIN * roofline.cycles() <= alone
    factors = {name for each in together.operations if each.is_contraction for name in each.sources}
    waits = any(tensor.weight and tensor.name in factors for tensor in together.tensors)  # until those are loaded
    return JOIN_GAIN * (roofline.cycles() + roofline.weights if waits else best(together)) <= alone


def hands_over_well(together: Graph, target: Rdu) -> bool:
    """Whether a pipeline would gain nothing by its streams: it only multiplies, and what its products hand on fits
    homes that are wide enough to keep all the compute units busy."""
    products = [each for each in together.operations if each.combiner]
    handed = sum(together.tensors_by_name[each.result.tensor].bytes for each in products[:-1])
    fits = handed <= SRAM_SHARE / 2 * target.sram_bytes and _most_streams(target) >= WIDE
    return fits and all(each.is_contraction for each in products)


def _most_streams(target: Rdu) -> int:
    return 1 << max(0, int(STREAM_SHARE * target.pmus).bit_length() - 1 + target.has_ported_memories)


def _paying(
    homes: list[Home],
    plain: list[PartRequest],
    least: list[float],
    pipelines: Container[int],
    mapper: PartMapper,
    phases: Sequence[range],
) -> list[PartRequest]:
    """The requests with those homes that make the whole no slower. Schedules weed the homes out, so that few designs
    are made in vain. `least` is a bound on each call's cycles with no home; where that leaves a doubt, the call is
    scheduled with none, and mapped too if routing has cost it time."""
    scheduled, mapped, placed = set[int](), set[int](), False
    later = {number for calls in phases for number in calls}
    allowed = mapper.target.reconfigure_cycles * TRUST
    least = [bound + allowed * (number in later) for number, bound in enumerate(least)]
    is_wide = isinstance(mapper.target, Rdu) and _most_streams(mapper.target) >= WIDE

    def changes(cycles: Sequence[float]) -> list[float]:
        """Wide homes seldom lose, so they get the benefit of the doubt while the whole is sure to gain."""
        found = [now if now == inf else now - was for now, was in zip(cycles, least, strict=True)]
        benefit = allowed * (is_wide and sum(found) <= 0)
        return [each - benefit * (at not in scheduled and at not in later) for at, each in enumerate(found)]

    for attempt in count():
        if not homes:
            break
        tried = _beside(_keeping(plain, homes, tentative=True), phases)
        spanned, cycles = sorted({number for home in homes for number in home.span}), list(least)
        if placed:
            mapper.prepare(tried[number] for number in spanned if number not in later)
        for number in spanned:
            is_due = placed and number not in later
            cycles[number] = mapper.cost([tried[number]]) if is_due else mapper.hoped_cycles(tried[number])
        while losing := _losing(homes, changes(cycles), pipelines):
            doubtful = {number for home in homes if home.tensor in losing for number in home.span} - scheduled
            narrowed = {
                at
                for at in scheduled.intersection(spanned)
                if cycles[at] > NARROWED * max(least[at], mapper.hoped_cycles(tried[at]))
            }
            if inf in cycles or not (doubtful or narrowed - mapped):
                break
            for number in doubtful:
                least[number] = mapper.hoped_cycles(plain[number])
            for number in narrowed - mapped:
                least[number] = mapper.cost([plain[number]])
            mapped |= narrowed
            scheduled |= doubtful
        if placed and (not losing or sum(cycles[number] - least[number] for number in spanned) <= 0):
            return tried
        placed = placed or not losing
        worst = max(losing.values(), default=0) / 2 if attempt < CAREFUL_ROUNDS else 0
        homes = [home for home in homes if home.tensor not in losing or losing[home.tensor] < worst]
    return plain


def _possible_homes(graph: Graph, plain: Sequence[PartRequest], target: Rdu) -> Iterator[Home]:
    """One for each tensor that no call knows by two names."""
    users, twice = defaultdict[str, dict[int, str]](dict), set()
    for number, (call, _) in enumerate(plain):
        for operand, name in call.bindings.items():
            if users[name].setdefault(number, operand) != operand:
                twice.add(name)
    lives = lifetimes(graph)
    for tensor in graph.tensors:
        if tensor.name in users and tensor.name not in twice:
            yield Home(tensor.name, users[tensor.name], lives[tensor.name], target.pmus_for(tensor.bytes))


def _promising(
    candidates: Sequence[Home],
    tensors: Mapping[str, Tensor],
    groups: Sequence[Call],
    rooflines: Sequence[GroupRoofline | None],
    shares: Sequence[float],
    room: int,
    target: Rdu,
) -> list[Home]:
    """Those that fit, first those that are used most often for the time that they stay, and last those that take over
    half of the room. Each gets the units for the streams that its calls want, if those are worth their rent. One is
    passed over if the roofline finds its calls hardly better in time and traffic together."""
    taken, on_chip, found = [0] * len(groups), defaultdict[int, dict[str, int]](dict), []
    most, activations = _most_streams(target), {home.tensor for home in candidates}

    def cycles(number: int, also: Mapping[str, int]) -> float:
        units = {**on_chip[number], **also}
        own = {operand: units[name] for operand, name in groups[number].bindings.items() if name in units}
        return roofline.cycles(own) if (roofline := rooflines[number]) else 0

    def operands(number: int, names: Container[str]) -> list[str]:
        return [operand for operand, name in groups[number].bindings.items() if name in names]

    def traffic(number: int, tensor: str) -> float:
        own = operands(number, {tensor})
        return sum(roofline.dram_cycles[operand] for operand in own) if (roofline := rooflines[number]) else 0

    def least_units(number: int, tensor: str) -> int:
        own = operands(number, {tensor})
        return sum(roofline.least_units[operand] for operand in own) if (roofline := rooflines[number]) else 1

    def streams(number: int, tensor: str) -> int:
        if not (roofline := rooflines[number]):
            return 1
        wanted = roofline.streams(operands(number, activations), operands(number, {tensor}))
        return max(1, ceil(wanted * sqrt(shares[number])))

    for home in sorted(candidates, key=lambda home: (2 * home.units > room, -len(home.operands) / len(home.span))):
        wanted = min(2 ** (max(streams(at, home.tensor) for at in home.operands) - 1).bit_length(), most)
        wanted = min(wanted, ceil(most / 2)) if any(shares[at] < 1 / 3 for at in home.operands) else wanted
        vectors = tensors[home.tensor].size / target.bank_words(tensors[home.tensor].precision)
        rent = RENT / target.pmus * sum(each.least for each in rooflines[home.span.start : home.span.stop] if each)
        vectors *= sum(streams(at, home.tensor) > 1 for at in home.operands)
        while wanted > home.units and vectors / wanted < rent * (wanted - max(home.units, wanted // 2)):
            wanted //= 2
        lends = target.pmus <= FEW_UNITS and len(home.span) > len(home.operands)
        roomy = target.pmus_for(tensors[home.tensor].bytes / (1 - SPARE_ROOM)) * lends
        least = max(home.units, roomy, *(least_units(at, home.tensor) for at in home.operands))
        rows = next((each.rows for at in home.operands if (each := rooflines[at]) and each.rows > 1), 0)
        wanted = _aligned(wanted, rows) if rows and target.has_ported_memories else wanted
        units = next(units for units in count(least) if share_evenly(wanted, units))
        spare = room - max(taken[home.span.start : home.span.stop])
        if (units := units if units <= spare else least) > spare:
            continue
        before, after = (
            sum(cycles(at, also) for at in home.operands) for also in ({}, {home.tensor: min(units, wanted)})
        )
        spared = sum(traffic(at, home.tensor) for at in home.operands)
        idle = sum(each.least for at in home.span if at not in home.operands and (each := rooflines[at]))
        crowding = IDLE_RENT * idle * units / target.pmus * (units >= WIDE)
        if before - after + HOPE * TRAFFIC_WEIGHT * spared - crowding >= HOME_GAIN * before:
            occupies = ceil(tensors[home.tensor].bytes / units) * lends
            found.append(home._replace(units=units, spared=spared, occupies=occupies))
            for number in home.span:
                taken[number] += units
                on_chip[number][home.tensor] = min(units, wanted)
    return found


def _aligned(units: int, rows: int) -> int:
    """Somewhat fewer units, so that each has whole rows, and if it can be, a power of two of them as multipliers do."""
    each = 2 ** (ceil(rows / units) - 1).bit_length()
    whole = [count for count in range(units, units // 3, -1) if rows % count == 0]
    return whole[0] if rows % each and whole else ceil(rows / each)


def _sited(
    homes: Sequence[Home], groups: Sequence[Call], free: set[int], siting: HomeSites, phases: Sequence[range]
) -> Iterator[Home]:
    """In the order that they start, each takes the sites that an equal call's operand had, so that equal layers share
    a design; or else some that have been free since its phase began."""
    busy_until, earlier = dict.fromkeys(free, -1), defaultdict[object, list[tuple[int, ...]]](list)
    began = {number: calls.start for calls in phases for number in calls}
    for home in sorted(homes, key=lambda home: home.span.start):
        start = home.span.start
        uses = [earlier[id(groups[at].callee), name, home.units] for at, name in home.operands.items()]
        sites = next((each for use in uses for each in use if all(busy_until[site] < start for site in each)), ())
        for since in (began.get(start, start), start):
            if not sites and len(unused := {site for site, last in busy_until.items() if last < since}) >= home.units:
                sites = siting.among(unused, home.units)
        for use in uses:
            use.append(sites)
        busy_until |= dict.fromkeys(sites, home.span[-1])
        yield home._replace(sites=sites)


def _beside(requests: list[PartRequest], phases: Sequence[range]) -> list[PartRequest]:
    """The calls of one phase keep off all of its homes but their own."""
    for calls in phases:
        own = {at: {site for sites in requests[at].options.sites.values() for site in sites} for at in calls}
        taken = {site for at in calls for site in (*own[at], *requests[at].options.reserved)}
        for at in calls:
            call, options = requests[at]
            requests[at] = PartRequest(call, replace(options, reserved=tuple(sorted(taken - own[at]))))
    return requests


def _losing(homes: Sequence[Home], changes: Sequence[float], pipelines: Container[int]) -> dict[str, float]:
    """The tensors that cost more than they save, with the difference. `changes` are each call's cycles with all the
    homes, less those with none. A saving is shared among the call's operands and a loss among all that it must leave
    room for, each by its units. Of the homes under which a call is refused, the largest of its operands goes first.
    A pipeline's result takes all the blame, since a home for it limits the teams. For as long as the whole is no
    slower, the traffic that a home spares counts as it does for a schedule."""
    credit = TRAFFIC_WEIGHT * (sum(changes) <= 0)
    balance, present = {home.tensor: -credit * home.spared for home in homes}, defaultdict[int, list[Home]](list)
    for home in homes:
        for number in home.span:
            present[number].append(home)
    for number, near in present.items():
        used = [home for home in near if number in home.operands]
        if number in pipelines and changes[number] > 0 and (made := [x for x in used if x.span.start == number]):
            used = near = made
        if changes[number] == inf:
            balance[max(used or near, key=lambda home: home.units).tensor] = inf
            continue
        sharing = used if changes[number] < 0 else near
        weights = [each.units * (IDLE_BLAME if each.occupies and each not in used else 1) for each in sharing]
        for home, weight in zip(sharing, weights, strict=True):
            balance[home.tensor] += changes[number] * weight / sum(weights)
    refused = {name: cycles for name, cycles in balance.items() if cycles == inf}
    return refused or {name: cycles for name, cycles in balance.items() if cycles > 0}


def _keeping(requests: Sequence[PartRequest], homes: Sequence[Home], tentative: bool = False) -> list[PartRequest]:
    changed = list(requests)
    for home in homes:
        for number in home.span:
            call, options = changed[number]
            if name := home.operands.get(number):
                tier, sites = options.tier | {name: "sram"}, options.sites | {name: home.sites}
                options = replace(options, tier=tier, sites=sites, tentative=tentative)
            elif home.occupies and call.macs and options.share == 1:
                occupied = {*options.occupied, *((site, home.occupies) for site in home.sites)}
                options = replace(options, occupied=tuple(sorted(occupied)))
            else:
                options = replace(options, reserved=tuple(sorted({*options.reserved, *home.sites})))
            changed[number] = PartRequest(call, options)
    return changed
