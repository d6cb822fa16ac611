"""Groups that stream into one another, as the two products and the softmax of attention do, or run side by side."""

from collections.abc import Callable, Iterator, Sequence

from msgspec.structs import replace

from meshloom.ir.graph import Graph
from meshloom.transform.fusion.calls import Callees, FusedGroup, declined

MAX_JOINED = 5
"""Groups in one pipeline."""
MAX_DISTANCE = 32
"""The most groups that one is moved past to join another."""


def pipelines(
    groups: Sequence[FusedGroup], callees: Callees, joins: Callable[[Graph, Sequence[Graph]], str]
) -> list[FusedGroup]:
    """From the last group back, each takes in as many of the groups that feed only it as the target will have.

    Feeders with two products that stream by themselves are taken whole, and only if that beats leaving them together.
    """
    waiting, done, reasons = list(groups), [], dict[tuple[int, int], str]()

    def why_not(chain: Sequence[FusedGroup]) -> str:
        together, *apart = (
            callee for each in (_joined(chain, callees), *chain) if isinstance(callee := each.call.callee, Graph)
        )
        if (key := (id(together), len(apart))) not in reasons:
            reasons[key] = joins(together, apart)
        return reasons[key]

    while waiting:
        last = waiting.pop()
        places = list(_feeders(last, waiting, callees))
        feeders = [waiting[place] for place in reversed(places)]
        chains = (feeders[first:] for first in range(len(feeders)) if last.call.macs)
        own = next((each for each in chains if sum(bool(at.call.macs) for at in each) > 1 and not why_not(each)), [])
        if own:
            feeders[-len(own) :] = [_joined(own, callees)]
        for first in range(len(feeders)):
            if not (reason := why_not(chain := [*feeders[first:], last])):
                last = _joined(chain, callees)
                for place in places[: len(places) - first]:
                    del waiting[place]
                break
            if len(chain) == 2:
                last = last._replace(apart=declined(last.operations[0], chain[0].operations[0], reason))
        done.append(last)
    return done[::-1]


def siblings(groups: Sequence[FusedGroup], callees: Callees, fits: Callable[[Graph], bool]) -> list[FusedGroup]:
    """Joins neighbouring element-wise groups that need nothing of one another, for as long as the whole `fits`."""
    done: list[FusedGroup] = []
    for group in groups:
        whole = _joined([done[-1], group], callees) if done and _are_siblings(done[-1], group) else None
        if whole and isinstance(whole.call.callee, Graph) and fits(whole.call.callee):
            done[-1] = whole
        else:
            done.append(group)
    return done


def _are_siblings(one: FusedGroup, other: FusedGroup) -> bool:
    return all(
        a.operations
        and not any(op.combiner for op in a.operations)
        and set(a.call.destinations).isdisjoint(b.call.bindings.values())
        for a, b in ((one, other), (other, one))
    )


def _feeders(last: FusedGroup, earlier: Sequence[FusedGroup], callees: Callees) -> Iterator[int]:
    """The places, latest first, of groups whose results only `last` and the others found use, and which can wait
    until `last` runs. Beside those, one may have smaller results for later groups, as a split softmax has its peaks."""
    members, overwritten, count = set(last.members), set[str](), 1
    before = {number for group in earlier[-MAX_DISTANCE:] for number in group.members}
    for place in reversed(range(max(0, len(earlier) - MAX_DISTANCE), len(earlier) if last.operations else 0)):
        group = earlier[place]
        inside = members | set(group.members)
        results = [callees.tensors[name] for name in group.call.destinations]
        fed = [each for each in results if callees.users[each.name] <= inside and callees.users[each.name] & members]
        private = fed and all(
            each.role == "temporary"
            and (each in fed or (each.size < fed[0].size and callees.users[each.name].isdisjoint(before - inside)))
            for each in results
        )
        if group.operations and private and overwritten.isdisjoint(group.call.sources):
            yield place
            members, count = inside, count + 1
            if count == MAX_JOINED:
                return
        else:
            overwritten.update(group.call.destinations)


def _joined(chain: Sequence[FusedGroup], callees: Callees) -> FusedGroup:
    """It has the name of its first product."""
    members = tuple(number for group in chain for number in group.members)
    operations = [operation for group in chain for operation in group.operations]
    name = next((group for group in chain if group.call.macs), chain[0]).call.name
    return FusedGroup(members, operations, replace(callees.call(members, operations), name=name), chain[0].apart)
