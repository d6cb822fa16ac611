"""Keeps tensors in memory units between the calls that write and read them, where that is no slower.

A buffer that keeps its units keeps its contents. So a tensor is given sites, the calls that use it are pinned to them,
and the calls in between are kept off them. A roofline chooses what to try, and the calls' own designs decide.
"""

from collections import defaultdict
from collections.abc import Container, Iterator, Sequence
from itertools import count
from math import ceil, inf

from msgspec.structs import replace

from meshloom.cost.group_roofline import GroupRoofline
from meshloom.cost.objective import TRAFFIC_WEIGHT
from meshloom.errors import exhausted
from meshloom.ir.collective import Collective
from meshloom.ir.graph import Call, Graph
from meshloom.mapping.rdu.home_sites import WIDE, HomeSites, central_memories
from meshloom.pipeline.graphs.home_choice import SRAM_SHARE, Home, HomeChooser, most_streams
from meshloom.pipeline.graphs.parts import PartMapper, PartRequest
from meshloom.pipeline.graphs.tiers import lifetimes
from meshloom.target.rdu import Rdu

IDLE_BLAME = 0.1
"""Each of those units then counts for so little of a call's loss."""
CAREFUL_ROUNDS = 3
"""In so many rounds only the homes that lose most are given up, since the others may gain without them."""
REGRET = 0.99
"""Homes are taken back if the whole took under this share of the time before they were weeded out."""
NARROWED = 1.02
"""A design that is so much slower than its schedule did not route at first, and may not without its homes either."""
TRUST = 0.75
"""In configurations: a call so near its bound in DRAM need not be tried there. In a shared phase it saves one."""
NEAR = 0.06
"""Nor need one that is within this share of it."""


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
    siting = HomeSites(target, most_streams(target))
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
    promising = list(
        HomeChooser(graph.tensors_by_name, groups, rooflines, shares, phases, room, target).promising(candidates)
    )
    homes = list(_sited(promising, groups, free, siting, phases))
    pipelines = {number for number, each in enumerate(rooflines) if each and each.is_pipeline}
    return _paying(homes, plain, [each.least if each else 0 for each in rooflines], pipelines, mapper, phases)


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
    is_wide = isinstance(mapper.target, Rdu) and most_streams(mapper.target) >= WIDE

    def changes(cycles: Sequence[float]) -> list[float]:
        """Wide homes seldom lose, so they get the benefit of the doubt while the whole is sure to gain."""
        found = [now if now == inf else now - was for now, was in zip(cycles, least, strict=True)]
        trusted = set(range(len(found))) - scheduled - later if is_wide and sum(found) <= 0 else set[int]()
        return [each - max(allowed, NEAR * least[at]) * (at in trusted) for at, each in enumerate(found)]

    best: tuple[float, list[Home]] = inf, []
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
            if is_wide:  # the worst may settle it
                worst_first = sorted(doubtful, key=lambda at: (least[at] - cycles[at], at))
                doubtful = set(worst_first[: ceil(2 / 3 * len(doubtful))])
            for number in doubtful:
                least[number] = mapper.hoped_cycles(plain[number])
            for number in narrowed - mapped:
                least[number] = mapper.cost([plain[number]])
            mapped |= narrowed
            scheduled |= doubtful
        if placed and (not losing or sum(cycles[number] - least[number] for number in spanned) <= 0):
            return tried
        if not placed:
            best = min(best, (sum(cycles), homes), key=lambda each: each[0])
            if not losing and best[0] < REGRET * sum(cycles):  # a home was blamed for less than it gave its readers
                homes = best[1]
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
