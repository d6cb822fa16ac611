import pickle
from dataclasses import replace as changed
from itertools import pairwise
from random import Random
from statistics import mean

import pytest
from msgspec.structs import replace
from support.netlists import Netlist, faults, gemm_grid, latency

from meshloom.errors import BadInput
from meshloom.pnr import Unroutable, grid_start, place_and_route
from meshloom.target.load import load_target

PLASTICINE = load_target("plasticine")


def routed(design, graph, seed=0, **options):
    placed = place_and_route(design.units, design.nets, graph, seed=seed, **options)
    assert faults(placed, graph) == []
    assert [replace(net, route=None) for net in placed.nets] == design.nets
    assert [(unit.name, unit.kind) for unit in placed.units] == [(unit.name, unit.kind) for unit in design.units]
    return placed


def routed_grid(target, *shape, seed=0):
    design, grid = gemm_grid(target, *shape)
    return routed(design, target.graph, seed, start=grid_start(design.units, design.nets, target.graph, grid))


def refusal(design, graph, **options):
    with pytest.raises(Unroutable) as caught:
        place_and_route(design.units, design.nets, graph, seed=0, **options)
    return caught.value


@pytest.mark.parametrize("rows, cols", [(4, 16), (8, 8), (16, 4), (7, 9)])
def test_full_plasticine_grids_route_with_and_without_a_start(rows, cols):
    for seed in range(3):
        routed_grid(PLASTICINE, rows, cols, 1, 2, seed=seed)
        routed(gemm_grid(PLASTICINE, rows, cols, 1, 2)[0], PLASTICINE.graph, seed)


@pytest.mark.parametrize(
    "name, shape", [("plasticine-sara", (20, 10)), ("plasticine-sara", (10, 20, 2, 3)), ("sn40l", (26, 40))]
)
def test_large_grids_route_on_every_pcu(name, shape):
    target = load_target(name)
    assert sum(unit.kind == "pcu" for unit in routed_grid(target, *shape).units) == target.pcus


def test_random_netlists_are_routed_legally_or_refused():
    outcomes = set()
    for seed in range(40):
        random, design = Random(seed), Netlist()
        links = {"links.vector": random.randint(1, 2), "links.scalar": random.randint(1, 2)}
        graph = load_target("plasticine-sara", {"mesh.rows": 6, "mesh.cols": 5, "ag.count": 20} | links).graph
        sites = random.sample(range(len(graph.sites)), random.randint(8, 40))
        units = [design.unit(graph.sites[site].kind, site if random.random() < seed / 40 else -1) for site in sites]
        inner = [unit for unit in units if design.units[unit].kind != "ag"]
        for root in units + inner:
            leaves = random.choices(inner, k=random.randint(1, 2))
            design.net(root, leaves, random.choice(["vector", "scalar"]), join=random.random() < 0.3)
        try:
            placed = routed(design, graph, seed)
        except Unroutable as error:
            outcomes.add(error.resource)
            assert error.needed > error.available
        else:
            outcomes.add("routed")
            assert all(
                before.site in (-1, after.site) for before, after in zip(design.units, placed.units, strict=True)
            )
    assert outcomes >= {"routed", "nets on the busiest link"}


def test_a_seed_fixes_the_result():
    first, again, other = (routed_grid(PLASTICINE, 8, 8, 1, 2, seed=seed) for seed in (5, 5, 2**63 - 1))
    assert first == again != other


def test_small_designs_stay_short_on_any_mesh():
    for rows, cols in ((8, 8), (16, 8), (52, 40), (128, 128)):
        target = load_target("plasticine", {"mesh.rows": rows, "mesh.cols": cols, "ag.count": 2 * rows + 2})
        for side, most in ((1, 3), (2, 6), (4, 13)):
            assert max(map(latency, routed_grid(target, side, side, 1, 2).nets)) <= most


def test_reserved_sites_stay_empty_unless_a_unit_is_pinned_there():
    design, _ = gemm_grid(PLASTICINE, 4, 4, 1, 2)
    reserved = range(32, 96)
    home = design.unit("pmu", 33)
    design.net(home, [design.unit("ag")])
    assert [
        unit.site for unit in routed(design, PLASTICINE.graph, reserved=reserved).units if unit.site in reserved
    ] == [33]
    with pytest.raises(BadInput, match="cannot reserve site 162"):
        routed(design, PLASTICINE.graph, reserved=[162])


def test_a_start_decides_where_a_design_lies():
    design, graph = Netlist(), load_target("sn40l").graph
    units = [design.unit("pcu") for _ in range(30)]
    for pair in pairwise(units):
        design.net(pair[0], pair[1:])
    for x, y in ((8, 8), (32, 44)):
        placed = routed(design, graph, start=dict.fromkeys(units, (x, y)))
        sites = [graph.sites[unit.site] for unit in placed.units]
        assert mean(abs(site.x - x) + abs(site.y - y) for site in sites) < 12


def test_degenerate_netlists():
    design = Netlist()
    assert routed(design, PLASTICINE.graph).units == ()
    unit = design.unit("pcu")
    design.unit("pmu")
    design.net(unit, [unit, unit])
    design.net(unit, [])
    assert [net.route.links for net in routed(design, PLASTICINE.graph).nets] == [(), ()]


def test_counting_refuses_before_any_search():
    crowd, fan, twins = Netlist(), Netlist(), Netlist()
    for _ in range(64):
        crowd.unit("pcu")
    assert refusal(crowd, PLASTICINE.graph, reserved=[0, 1]).missing == ["pcu sites: needs 64, has 63"]
    source = fan.unit("pmu")
    for _ in range(2):
        fan.net(source, [fan.unit("pcu")])
    assert refusal(fan, PLASTICINE.graph).missing == ["vector outputs of pmu0: needs 2, has 1"]
    twins.unit("pcu", 0), twins.unit("pcu", 0)
    assert refusal(twins, PLASTICINE.graph).missing == ["pcu at site 0, for pcu0: needs 2, has 1"]
    design, _ = gemm_grid(PLASTICINE, 8, 8, 1, 2)
    error = refusal(design, changed(PLASTICINE.graph, links=PLASTICINE.graph.links[:4]))
    assert (error.resource, error.available) == ("links", 8)


def test_congestion_is_refused_with_its_network_and_extent():
    target = load_target("plasticine-sara", {"links.vector": 1})
    error = refusal(gemm_grid(target, 12, 12, 2, 3)[0], target.graph)
    assert (error.network, error.available, error.exit_code) == ("vector", 1, 3)
    assert error.needed > 1 and error.overuse > 100
    copy = pickle.loads(pickle.dumps(error))
    assert (copy.as_dict(), copy.overuse) == (error.as_dict(), error.overuse)


def test_the_route_check_sees_planted_faults():
    placed, graph = routed_grid(PLASTICINE, 8, 8, 1, 2), PLASTICINE.graph
    net = max(placed.nets, key=lambda each: len(each.route.links))
    for fault, route in (
        ("leaf not reached", replace(net.route, links=net.route.links[:-1])),
        ("not a tree", replace(net.route, links=net.route.links[::-1])),
        ("entry off the root", replace(net.route, entry=net.route.links[-1][1])),
    ):
        assert fault in faults(placed._replace(nets=(replace(net, route=route),)), graph)
    assert faults(placed._replace(nets=(net,) * 5), graph) == ["link over capacity"]
    assert "shared site" in faults(placed._replace(units=(*placed.units, placed.units[0])), graph)
