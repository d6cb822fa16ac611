"""What a design's parts leave in memory for each other is still there when it is read, and all of it fits."""

from collections import Counter
from itertools import groupby

from meshloom.design.design import Design
from meshloom.ir.graph import Call, Graph
from meshloom.target.rdu import Rdu
from meshloom.target.tensix import Tensix
from meshloom.verify.findings import Findings, require
from meshloom.verify.operations import uses_of


def check(design: Design, findings: Findings) -> None:
    """Each part is proved to fit alone, which is all that independent calls need."""
    graph, target = design.workload, design.target
    assert isinstance(graph, Graph)
    users = uses_of(graph)
    if graph.independent:
        require(max(users.values(), default=1) == 1, "calls that are said to be independent share a tensor")
        if isinstance(target, Tensix):
            from meshloom.verify.tensix.preloads import check_preloaded

            check_preloaded(design, [{} for _ in design.order], [[] for _ in design.order])
    elif isinstance(target, Rdu | Tensix):
        for _, calls in groupby((call for call, _ in design.calls), lambda call: call.sends):
            _check_capacity(design, target, list(calls))
        if isinstance(target, Rdu):
            _check_sites(design)
        else:
            from meshloom.verify.tensix.handovers import check_pages

            check_pages(design, target)
        findings.steps += users.total()
        findings.prove("handovers: each call finds its tensors where they were left, and all that is live fits")


def home(part: Design, operand: str) -> tuple[int, ...]:
    """The sites that hold an operand, in order. It has none if it is in DRAM."""
    if not any(tensor.name == operand and tensor.tier == "sram" for tensor in part.tensors):
        return ()
    found = (
        tuple(phase.units[unit].site for unit in buffer.units)
        for phase in part.running_phases
        for buffer in phase.buffers
        if buffer.name == operand
    )
    return next(found, ())


def _check_capacity(design: Design, target: Rdu | Tensix, calls: list[Call]) -> None:
    """For the calls of one stage of chips. Memory is taken when a tensor first has a value, and given back after its
    last use unless the host or another stage needs it."""
    users = Counter(name for call in calls for name in {*call.sources, *call.destinations})
    arriving = {name for call, _ in design.calls if call.sends for name in call.destinations}
    leaving = {name for call, _ in design.calls if call.sends for name in call.sources}
    tensors, waiting, held = design.tensors_by_name, users.copy(), Counter[str]()
    sizes = {name: tensor.bytes for name, tensor in tensors.items()}
    live = {name for name in users if tensors[name].comes_in or name in arriving}
    for name in live:
        held[tensors[name].tier] += sizes[name]
    for call in calls:
        touched = {*call.sources, *call.destinations}
        for name in touched - live:
            held[tensors[name].tier] += sizes[name]
        live |= touched
        for dram in target.drams.values():
            fits = dram.bytes is None or held[dram.tier] <= dram.bytes
            require(fits, f"during '{call.name}', {dram.tier} holds {held[dram.tier]} bytes, over its {dram.gib} GiB")
        for name in touched:
            waiting[name] -= name not in leaving
            if not waiting[name] and tensors[name].role in ("input", "temporary") and not tensors[name].weight:
                held[tensors[name].tier] -= sizes[name]


def _check_sites(design: Design) -> None:
    """Follows which share of which tensor each site holds. A site that no part has used holds whatever was loaded."""
    tensors = design.tensors_by_name
    holders: dict[int, tuple[str, int] | None] = {}
    homes: dict[str, tuple[int, ...]] = {}
    for call, part in design.calls:
        intact = set[int]()
        for operand, name in (call.writes | call.reads).items():
            sites, tensor = home(part, operand), tensors[name]
            require(bool(sites) == (tensor.tier == "sram"), f"'{call.name}' has no home for '{name}'")
            loaded = tensor.comes_in and homes.setdefault(name, sites) == sites
            for share, site in enumerate(sites if operand in call.reads else ()):
                held = holders.setdefault(site, (name, share) if loaded else None)
                require(held == (name, share), f"'{call.name}' reads '{name}' from site {site}, which does not hold it")
            intact.update(sites if operand not in call.writes else ())
        for site, size in () if part.parts else part.options.occupied:  # its own phases are proved to leave that room
            if (held := holders.get(site)) and size * len(homes[held[0]]) >= tensors[held[0]].bytes:
                intact.add(site)
        holders |= {unit.site: None for phase in part.running_phases for unit in phase.units if unit.site not in intact}
        for operand, name in call.writes.items():
            holders |= {site: None for site in homes.get(name, ()) if (holders.get(site) or ("",))[0] == name}
            homes[name] = home(part, operand)
            holders |= {site: (name, share) for share, site in enumerate(homes[name])}
    for name, sites in homes.items():
        if tensors[name].goes_out or tensors[name].weight:
            kept = all(holders.get(site) == (name, share) for share, site in enumerate(sites))
            require(kept, f"'{name}' is overwritten on the chip before the end")
