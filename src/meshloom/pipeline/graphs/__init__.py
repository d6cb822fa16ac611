"""A graph on one target: fuse its operations, give each group a form, place the tensors, and map each distinct call."""

from collections.abc import Mapping, Sequence
from functools import partial
from math import inf
from typing import Any, NamedTuple

from msgspec.structs import replace

from meshloom.cost.graph_bound import lower_bound
from meshloom.cost.group_roofline import GroupRoofline
from meshloom.design.design import Design, composed, last_program
from meshloom.design.preload import Preload
from meshloom.design.shared_phase import SharedPhase
from meshloom.ir.gemm import Gemm
from meshloom.ir.graph import Call, Graph, Operation
from meshloom.ir.rewrites import Rewrite
from meshloom.ir.workload import Options, Workload
from meshloom.pipeline.families import family
from meshloom.pipeline.graphs.arrangement import Arrangement, arranged
from meshloom.pipeline.graphs.forms import GroupForm, is_long_and_large, is_norm_pipeline, last_is_best, variants
from meshloom.pipeline.graphs.home_choice import SRAM_SHARE, hands_over_well, joining_may_pay
from meshloom.pipeline.graphs.parts import MappedPart, PartMapper, PartRequest
from meshloom.pipeline.graphs.precedent import Precedent
from meshloom.pipeline.graphs.preloading import Preloader
from meshloom.pipeline.graphs.shares import call_cycles
from meshloom.pipeline.graphs.tiers import dram_tiers
from meshloom.target.families import AnyTarget
from meshloom.target.rdu import Rdu
from meshloom.transform.common_values import common_values
from meshloom.transform.fusion import fuse
from meshloom.transform.fusion.grouping import Apart
from meshloom.transform.in_place import in_place
from meshloom.transform.lowering import lower, lowered
from meshloom.transform.packing import merged_siblings, rows_first
from meshloom.transform.recomputing import deferred_biases, second_passes
from meshloom.transform.scaling import move_scales
from meshloom.transform.staging import stage

GENERAL_OPTIONS = ("seed", "ordered_floats", "as_written", "reserved", "minimize")
"""Those that are no part of a schedule."""
NEAR_BOUND = 1.25
"""A variant within this factor of its lower bound is not compared with the others."""
PLACED_SHARE = 0.8
"""A design seldom takes under this share of the cycles that its schedule has before placement."""
MERGING_GAIN = 0.02
"""Products are not worth merging to save configurations that take under this share of their lower bound."""


class MappedGraph(NamedTuple):
    """The rewrites that lead from a graph to its `calls`, and for each call the fused group that it was and its
    part."""

    rewrites: tuple[Rewrite, ...]
    declined: tuple[str, ...]
    calls: list[Call]
    groups: list[Call]
    parts: list[MappedPart]
    shared: tuple[SharedPhase, ...] = ()
    preloads: tuple[Preload, ...] = ()

    def design(self, source: Workload, earlier: Sequence[Rewrite], target: AnyTarget, options: Options) -> Design:
        designs = [part.design for part in self.parts]
        whole = composed(source, target, options, [*earlier, *self.rewrites], designs)
        return replace(whole, declined=self.declined, shared=self.shared, preloads=self.preloads)


def map_graph(
    source: Workload, rewrites: Sequence[Rewrite], target: AnyTarget, options: Options, args: Mapping[str, Any]
) -> Design:
    """One design for the graph that `rewrites` made of the source."""
    graph = last_program(source, rewrites)
    if isinstance(graph, Gemm):
        from meshloom.ir.gemm_graph import product_graph

        graph = product_graph(graph)
    assert isinstance(graph, Graph)
    return map_calls(graph, target, options, args).design(source, rewrites, target, options)


def map_calls(
    graph: Graph,
    target: AnyTarget,
    options: Options,
    args: Mapping[str, Any],
    mapper: PartMapper | None = None,
    is_model: bool = False,
    precedent: Precedent | None = None,
) -> MappedGraph:
    """The schedule that `options` give is that of every product, or in a graph with none, of every call. Their tiers
    and sites go by the graph's tensors. Graphs that share a `mapper` map their equal calls once. Only in a
    graph that `is_model` do short calls share phases, results replace operands, and weights come early. `precedent`
    rules some choices out, and learns the others."""
    mapper = mapper or PartMapper(target, args)
    return _GraphMapper(graph, target, options, mapper, is_model, precedent or Precedent()).mapped()


class _GraphMapper:
    def __init__(
        self,
        graph: Graph,
        target: AnyTarget,
        options: Options,
        mapper: PartMapper,
        is_model: bool,
        precedent: Precedent,
    ) -> None:
        self.target, self.options, self.precedent = target, options, precedent
        self.chip, self.mapper, self.ordered = family(target), mapper, options.ordered_floats
        self.prepared, self.unsharded = list[Rewrite](), tuple[str, ...]()
        if options.chips > 1:
            from meshloom.pipeline.graphs.chips import sharded

            self.prepared, self.unsharded = sharded(graph, target, options)
            graph = self.prepared[-1].graph
        self.prepared += self.chip.prepare(graph, options)
        graph = self.prepared[-1].graph if self.prepared else graph
        for transformation in (stage,) if self.ordered or options.no_fuse else (move_scales, stage):
            if step := transformation(graph):
                self.prepared.append(step)
                graph = self.prepared[-1].graph
        self.for_products = replace(options, tier={}, sites={}, no_fuse=False, chips=1, pipeline=1)
        general = Options(**{name: getattr(options, name) for name in GENERAL_OPTIONS})
        self.for_others = general if graph.macs else self.for_products
        self.is_free = self.for_products == general
        alone = options.chips > 1 or options.no_fuse or options.minimize != "time" or graph.independent
        self.preloads = is_model and not alone
        self.is_model = is_model and isinstance(target, Rdu) and self.is_free and not alone and not options.reserved
        self.graph, self.apart = self._streamlined(graph) if self.is_model else (graph, Apart())
        self.suspects: set[tuple[int, ...]] = set()
        """The sizes of the first operations of groups that the mapper has refused."""

    def _streamlined(self, graph: Graph) -> tuple[Graph, Apart]:
        """A model's values, made once or twice as suits fusion."""
        if common := common_values(graph):
            self.prepared.append(common)
            graph = common.graph
        if self.ordered:
            return graph, Apart()
        graph = self._packed(graph)
        is_long = partial(is_long_and_large, graph.tensors_by_name, self.target)
        deferred = deferred_biases(graph, partial(is_long, 2))
        if not (passes := second_passes(graph, partial(is_long, 1), deferred)):
            return graph, Apart(deferred=deferred)
        self.prepared.append(passes)
        return passes.graph, Apart(set(map(int, passes.witness["second"])), deferred)

    def _packed(self, graph: Graph) -> Graph:
        assert isinstance(self.target, Rdu)
        if merged := merged_siblings(graph, self._merging_pays):
            self.prepared += filter(None, [merged, move_scales(merged.graph)])
            graph = self.prepared[-1].graph
        if turned := rows_first(graph, self.target.dram.burst_bytes):
            self.prepared.append(turned)
        return turned.graph if turned else graph

    def _merging_pays(self, together: Graph, apart: Sequence[Graph]) -> bool:
        """Whether one product is faster than its siblings with their configurations, and its result fits a home."""
        mapper, each_call = self.mapper, self._call_cycles(together)
        least, saved = sum(lower_bound(group, mapper.target) for group in apart), (len(apart) - 1) * each_call
        result = sum(each.bytes for each in together.tensors if each.goes_out)
        assert isinstance(self.target, Rdu)
        if saved < MERGING_GAIN * least or result > SRAM_SHARE * self.target.sram_bytes or self.chip.declines(together):
            return False
        first, *others = map(self._likeliest, (together, *apart))
        hoped = mapper.hoped_cycles(first)
        return hoped <= least + saved or hoped < sum(map(mapper.hoped_cycles, others)) + saved

    def mapped(self) -> MappedGraph:
        """A group that its mapper refuses is cut back until it fits, which changes what can stay on chip."""
        fused = fuse(
            self.graph, self._declines, self._joins, self.ordered, self.options.no_fuse, self._is_short, self.apart
        )
        rewrites = [fused.rewrite]
        if placed := self.chip.place(rewrites[-1].graph, self.options):
            rewrites.append(placed)
        if self.is_model and (overwriting := in_place(rewrites[-1].graph)):
            rewrites.append(overwriting)
        groups = rewrites[-1].graph
        pinned = {tensor.name: tensor.tier for tensor in groups.tensors if tensor.tier} | self.options.tier
        tiers = dram_tiers(groups, self.target, pinned)
        rewrites += self._lowering(groups)
        graph = rewrites[-1].graph
        plain = [
            self._request(call, tiers, bool(group.macs)) for call, group in zip(graph.calls, groups.nodes, strict=True)
        ]
        declined = (*self.unsharded, *fused.declined)
        if self.preloads and (parts := self.chip.preloading(graph, plain, self.mapper)):
            return MappedGraph((*self.prepared, *rewrites), declined, graph.calls, groups.calls, parts)
        requests, beside, shared = self._arranged(graph, groups.calls, plain)
        self.mapper.prepare(request for at, request in enumerate(requests) if at not in beside)
        refused = {
            _signature(call.callee)
            for at, (call, request) in enumerate(zip(groups.calls, requests, strict=True))
            if at not in beside
            if isinstance(call.callee, Graph) and len(call.callee.nodes) > 1 and self.mapper.refusal(request)
        }
        if refused - self.suspects:
            self.suspects |= refused
            return self.mapped()
        parts = [beside.get(at) or self.mapper.required(request) for at, request in enumerate(requests)]
        mapped = MappedGraph((*self.prepared, *rewrites), declined, graph.calls, groups.calls, parts, shared)
        if not self.is_model or not isinstance(self.target, Rdu):
            return mapped
        preloader = Preloader(graph, groups.calls, parts, beside, self.target)
        preloader.run(requests, self.mapper)
        return mapped._replace(parts=preloader.parts, preloads=tuple(preloader.preloads))

    def _call_cycles(self, group: Graph) -> float:
        """What it costs to run a part of the group as a call of its own."""
        if self.is_model and isinstance(self.target, Rdu):
            return call_cycles(GroupRoofline(group, self.target), self.target)
        return self.target.reconfigure_cycles

    def _declines(self, group: Graph) -> str:
        if (reason := self.chip.declines(group)) or _signature(group) not in self.suspects:
            return reason
        refusal = self.mapper.refusal(self._alone(GroupForm(group, self.chip.forms(group)[0])))
        return refusal.message if refusal else ""

    def _is_short(self, group: Graph) -> bool:
        """Whether its traffic takes less time than another configuration would."""
        return lower_bound(group, self.target) < self.target.reconfigure_cycles and not self._declines(group)

    def _joins(self, together: Graph, apart: Sequence[Graph]) -> str:
        """Rooflines, then schedules, and only where those leave a doubt, designs."""
        if reason := self.chip.joins(together):
            return reason
        if self.chip.always_joins(together):
            return ""
        for_time = self.options.minimize == "time"
        if for_time and isinstance(self.target, Rdu) and not joining_may_pay(together, apart, self.target):
            return "their roofline is no better in one phase"
        if self.is_model and isinstance(self.target, Rdu) and hands_over_well(together, self.target):
            return "each product is as fast on a grid of its own, between homes"
        if self.precedent.rules_out(choice := ("join", len(apart)), together):
            return "they were left apart at a larger size and at a smaller one"
        reason = self._compared(together, apart)
        self.precedent.record(choice, together, taken=not reason)
        return reason

    def _compared(self, together: Graph, apart: Sequence[Graph]) -> str:
        """Why the groups are better left apart, if they are."""
        first, *others = map(self._likeliest, (together, *apart))
        mapper, each_call = self.mapper, self._call_cycles(together)
        saved = (len(apart) - 1) * each_call
        slower = f"the model finds them {'faster' if self.options.minimize == 'time' else 'thriftier'} apart"
        least = sum(lower_bound(group, mapper.target) for group in apart) + saved
        hoped = mapper.hoped_cycles(first)
        if least < hoped < inf and hoped > sum(map(mapper.hoped_cycles, others)) + saved:
            return slower
        if refusal := mapper.refusal(first):
            return refusal.message
        cycles = mapper.cost([first])
        if cycles <= least or cycles <= PLACED_SHARE * sum(map(mapper.hoped_cycles, others)) + saved < inf:
            return ""
        mapper.prepare(others)
        return "" if cycles <= mapper.cost(others) + saved else slower

    def _lowering(self, graph: Graph) -> list[Rewrite]:
        """The model chooses where a group has several variants, starting from the last. What the target declines as the
        first, such as a format that it does not multiply, stays refused. A schedule that the user gives is for that."""
        groups = {id(call.callee): call.callee for call in graph.calls if isinstance(call.callee, Graph)}
        offered = {
            key: variants(group, self.target, self.is_model and not self.ordered) for key, group in groups.items()
        }
        chosen, free = {key: each[0] for key, each in offered.items()}, self.is_free and not self.ordered
        if self.is_model and free:
            trusted = (key for key in groups if _signature(groups[key]) not in self.suspects)
            for key in [key for key in trusted if last_is_best(offered[key], self.target)]:
                chosen[key] = offered.pop(key)[-1]
        contested = (key for key, each in offered.items() if len(each) > 1 and free)
        offered = {key: self._open(offered[key]) for key in contested if not self.chip.declines(groups[key])}
        rivals = {key: list(map(self._alone, each)) for key, each in offered.items()}
        (mapper := self.mapper).prepare(requests[-1] for requests in rivals.values())
        for key, requests in rivals.items():
            chosen[key] = offered[key][-1]
            if (last := mapper.cost(requests[-1:])) > NEAR_BOUND * lower_bound(groups[key], mapper.target):
                bar = last / PLACED_SHARE
                cycles = [mapper.cost([each]) if mapper.hoped_cycles(each) <= bar else inf for each in requests]
                chosen[key] = offered[key][cycles.index(min(cycles))]
                for each in offered[key]:
                    self.precedent.record(each.form, each.group, taken=each is chosen[key])
        steps, forms = [], {id(each.group): each.form for each in chosen.values()}
        if split := {key: each.group for key, each in chosen.items() if each.group is not groups[key]}:
            nodes = (replace(call, callee=split.get(id(call.callee), call.callee)) for call in graph.calls)
            names = ", ".join(call.name for call in graph.calls if id(call.callee) in split)
            graph = replace(graph, nodes=tuple(nodes))
            steps.append(
                Rewrite("splitting", graph, (f"the work of {names} is cut another way, for more units to share",))
            )
        return [*steps, lower(graph, lambda group: forms[id(group)], self.ordered)]

    def _open(self, offered: list[GroupForm]) -> list[GroupForm]:
        return [each for each in offered if not self.precedent.rules_out(each.form, each.group)] or offered

    def _likeliest(self, group: Graph) -> PartRequest:
        offered = variants(group, self.target, self.is_model and not self.ordered)
        return self._alone(offered[-1 if is_norm_pipeline(offered[-1]) else 0])

    def _alone(self, variant: GroupForm) -> PartRequest:
        options = self.for_products if variant.group.macs else self.for_others
        return PartRequest(lowered(*variant, self.ordered), options)

    def _request(self, call: Call, tiers: Mapping[str, str], is_product: bool) -> PartRequest:
        bound, options = call.bindings, self.for_products if is_product else self.for_others
        tier = {own: tiers[name] for own, name in bound.items() if name in tiers}
        sites = {own: self.options.sites[name] for own, name in bound.items() if name in self.options.sites}
        return PartRequest(call, replace(options, tier=tier, sites=sites))

    def _arranged(self, graph: Graph, groups: list[Call], plain: list[PartRequest]) -> Arrangement:
        if not isinstance(self.target, Rdu) or graph.independent:
            return Arrangement(plain, {}, ())
        homeless = set(range(len(plain))) if self.options.no_fuse else set[int]()
        homeless |= {at for at, group in enumerate(groups) if self.precedent.rules_out("home", group.callee)}
        found = arranged(graph, groups, plain, self.target, self.mapper, homeless, self.is_model)
        for group, request in zip(groups, found.requests, strict=True):
            self.precedent.record("home", group.callee, taken=bool(request.options.sites))
        return found


def _signature(group: Graph) -> tuple[int, ...]:
    """What stays the same as a group is cut back, however its iterators are split."""
    first = group.nodes[0]
    assert isinstance(first, Operation)
    return tuple(tensor.size for tensor in group.tensors if tensor.name in first.sources)
