"""Pinned units on a plain mesh with one net a link, so that only the routers decide."""

from dataclasses import replace
from random import Random

import pytest
from support.netlists import Netlist, faults, latency

from meshloom.pnr import Unroutable, exact, pathfinder, place_and_route
from meshloom.target.graph import ResourceGraph, Site

KNOT = [(15, 2, 8), (6, 12, 5), (9, 5, 12), (0, 7, 5), (11, 1, 6), (14, 5, 2)]


def mesh(cols, rows):
    spots = [(x, y) for y in range(rows) for x in range(cols)]
    links = [(a, b) for a, (x, y) in enumerate(spots) for b, (u, v) in enumerate(spots) if abs(x - u) + abs(y - v) == 1]
    sites = [Site("element", x, y, (index,)) for index, (x, y) in enumerate(spots)]
    return ResourceGraph(tuple(sites), tuple(spots), tuple(links), {"vector": 1}, {"element": {"vector": (9, 9)}})


def route(graph, nets, joins=()):
    design = Netlist()
    for site in range(len(graph.sites)):
        design.unit("element", site)
    for index, (root, *leaves) in enumerate(nets):
        design.net(root, leaves, join=index in joins)
    placed = place_and_route(design.units, design.nets, graph, seed=0)
    assert faults(placed, graph) == []
    return placed


def router(*arguments):
    try:
        return route(*arguments).router
    except Unroutable:
        return None


def test_a_lone_net_takes_a_shortest_path():
    for leaf in range(1, 36):
        assert latency(route(mesh(6, 6), [(0, leaf)]).nets[0]) == 1 + leaf // 6 + leaf % 6


def test_a_join_takes_the_reverse_links():
    line = mesh(3, 1)
    assert router(line, [(0, 2), (0, 2)], [1]) == "pnr-negotiated"
    assert router(line, [(0, 2), (2, 0)]) == "pnr-negotiated"
    assert router(line, [(0, 2), (2, 0)], [1]) is None


def test_a_missing_link_is_named():
    one_way = replace(mesh(2, 1), links=((0, 1),))
    assert router(one_way, [(0, 1)])
    for nets, joins in (([(1, 0)], []), ([(0, 1)], [0])):
        with pytest.raises(Unroutable, match="vector paths for net0: needs 1, has 0"):
            route(one_way, nets, joins)


def test_only_the_exact_router_unties_the_knot(monkeypatch):
    assert router(mesh(4, 4), KNOT) == "pnr-exact"
    monkeypatch.setattr(exact, "route_exactly", lambda *_: None)
    assert router(mesh(4, 4), KNOT) is None


@pytest.mark.parametrize("budget", ["CONFLICTS", "MAX_STEP_VARIABLES"])
def test_the_exact_router_keeps_to_its_budgets(monkeypatch, budget):
    monkeypatch.setattr(exact, budget, 1)
    assert router(mesh(4, 4), KNOT) is None


def test_the_exact_router_alone_solves_whatever_negotiation_does(monkeypatch):
    graph, random = mesh(4, 4), Random(1)
    cases = [[random.sample(range(16), random.randint(2, 4)) for _ in range(6)] for _ in range(40)]
    solvable = [nets for nets in cases if router(graph, nets, [0, 3])]
    monkeypatch.setattr(pathfinder, "ROUNDS", 1)
    routers = [router(graph, nets, [0, 3]) for nets in solvable]
    assert None not in routers
    assert routers.count("pnr-exact") >= 10
