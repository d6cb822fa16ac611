"""Channels last: element c * places + p of a temporary moves to p * channels + c, in every operation alike."""

from msgspec.structs import replace

from meshloom.ir.graph import Operation
from meshloom.ir.layout import Layout
from meshloom.ir.rewrites import Rewrite
from meshloom.ir.workload import Options, Workload
from meshloom.verify.findings import Findings, require
from meshloom.verify.operations import tensors_of
from meshloom.verify.steps import identical, same_tensors


def check(before: Workload, step: Rewrite, options: Options, findings: Findings) -> None:
    source, result = same_tensors(before, step)
    tensors, shapes = tensors_of(source), {}
    for name, (places,) in step.witness.items():
        whole = isinstance(places, int) and places > 0 and not tensors[name].size % places
        require(whole and tensors[name].role == "temporary", f"'{name}' cannot be stored in another order")
        shapes[name] = tensors[name].size // int(places), int(places)
    for old, new in zip(source.nodes, result.nodes, strict=True):
        what = f"storing channels last changes what '{old.name}' gives"
        if isinstance(old, Operation) and isinstance(new, Operation):
            reads = tuple(
                replace(ours, layout=theirs.layout) for ours, theirs in zip(new.reads, old.reads, strict=True)
            )
            require(not any(read.lookup and read.layout.tensor in shapes for read in reads), what)
            pairs = [
                (old.result, new.result),
                *((a.layout, b.layout) for a, b in zip(old.reads, new.reads, strict=True)),
            ]
            require(all(_moved(a, b, *shapes[a.tensor]) if a.tensor in shapes else a == b for a, b in pairs), what)
            new = replace(new, reads=reads, result=old.result)
        else:
            require(shapes.keys().isdisjoint((*old.sources, *old.destinations)), what)
        require(identical(old, new), what)
        findings.steps += 1


def _moved(old: Layout, new: Layout, channels: int, places: int) -> bool:
    """Both addresses are linear in a channel and a place, so they match if the place stays inside its channel."""
    if (old.tensor, old.borders) != (new.tensor, new.borders):
        return False
    units: dict[int, int] = {}
    span = 0
    for (a,), (b,) in zip(old.axes, new.axes, strict=True):
        among_places = b.stride == a.stride * channels and a.stride >= 0
        if replace(b, stride=a.stride) != a or not (among_places or (a.stride == b.stride * places and a.border < 0)):
            return False
        if a.border >= 0 and (a.step <= 0 or units.setdefault(a.border, a.stride // a.step) * a.step != a.stride):
            return False
        span += a.stride * (a.size - 1) * (among_places and a.border < 0)
    before = sum(unit * old.borders[border].start for border, unit in units.items())
    span += sum(unit * (old.borders[border].limit - 1) for border, unit in units.items())
    channel, place = divmod(old.offset - before, places)
    return place + span < places and new.offset == (place + before) * channels + channel
