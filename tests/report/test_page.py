"""The pictures say what the rows and the designs say."""

import re
from xml.etree import ElementTree

import pytest
from msgspec.structs import replace
from support.programs import SEVEN_LOOPS, example, python, seven_loop

import meshloom
from meshloom.jobs import Job
from meshloom.report.document import Report
from meshloom.report.html import fragment, page
from meshloom.report.html.axes import Scale, spanning
from meshloom.report.html.chapters import chapters
from meshloom.report.html.floor_plan import floor_plan
from meshloom.report.html.pareto import sweep_chapter
from meshloom.report.html.parts import WIDTHS
from meshloom.report.html.roofline import roofline
from meshloom.report.html.timeline import LEFT, RIGHT, timeline
from meshloom.report.html.usage import usage
from meshloom.report.overview import overview
from meshloom.report.sweep import Point, Sweep
from meshloom.sim.timeline import StageTime

COLUMNS = WIDTHS["roomy"] - LEFT - RIGHT


def styled(figure, style):
    return [each for each in figure.drawings[0].shapes if style in each.attributes["class"].split()]


def strokes(figure, style):
    return sum(each.attributes["d"].count("M") for each in styled(figure, style))


def extent(figure, style):
    """The columns that a timeline's boxes of one style cover."""
    boxes = re.findall(r"M([\d.]+) [\d.]+h([\d.]+)", "".join(each.attributes["d"] for each in styled(figure, style)))
    return [(float(x) - LEFT, float(x) + float(width) - LEFT) for x, width in boxes]


def test_the_page_leads_with_time_share_of_peak_and_limit(product):
    text, row = page(Report([product.section])), product.row
    wanted = [f"{row.modeled_cycles:,} cycles", f"{row.pct_of_peak:.1f}%", "Limited by", "Floor plan"]
    places = [text.index(each) for each in wanted]
    assert places == sorted(places)
    assert not re.search(r"https?:|url\(|@import| src=|href=", text) and text.count("<script") == 1


def test_the_floor_plan_has_every_unit_and_every_loaded_link(product):
    figure, row, (phase,) = floor_plan(product.design), product.row, product.design.phases
    assert [strokes(figure, style) for style in ("compute", "memory", "edge")] == [
        row.pcu_used,
        row.pmu_used,
        row.ag_stages,
    ]
    assert strokes(figure, "idle") == len(product.design.target.graph.sites) - len(phase.units)
    links = [link for net in phase.nets if net.network == "vector" for link in net.route.links]
    assert row.vector_links == 2 and links
    assert strokes(figure, "load2") + 2 * strokes(figure, "load4") == len(links)
    assert len(styled(figure, "wire")) == sum(net.network == "vector" for net in phase.nets)


def test_a_cgra_shows_the_routes_of_its_configuration(cgra):
    used, figure = usage(cgra.design), floor_plan(cgra.design)
    assert used.budget == cgra.row.pipeline_ii and max(used.loads.values()) == cgra.row.max_link_occupancy
    assert set(used.loads) <= set(cgra.design.target.graph.links)
    assert strokes(figure, "link") == strokes(figure, "arrow") == len(used.loads) > 0
    assert {"load", "store"} <= {each.text for each in styled(figure, "op")}


def test_a_link_round_the_torus_is_not_drawn_across_the_chip(tensix):
    paths = "".join(each.attributes["d"] for each in styled(floor_plan(tensix.design), "link"))
    assert {abs(float(reach)) for reach in re.findall(r"[hv](-?[\d.]+)", paths)} == {30, 60}


@pytest.mark.parametrize(("dram_bytes", "roof"), [(10**6, "DRAM bandwidth"), (10**3, "the peak")])
def test_the_roofline_names_the_lower_roof(product, dram_bytes, roof):
    """A tenth of a peak of 10^13 a second. At one multiply-add a byte, 2,000 GB/s allow twice what it does."""
    row = replace(product.row, macs=10**6, time_us=1.0, pct_of_peak=10.0, dram_bytes=dram_bytes, compute_cycles=None)
    figure = roofline([row], product.design.target, 2000)
    assert f"the roof is {roof}. It reaches {'10.0%' if roof == 'the peak' else '50.0%'}" in figure.sentence
    _, _, ridge, peak, _, _ = map(float, styled(figure, "roof")[0].attributes["d"][1:].split())
    mark = styled(figure, "mark")[0].attributes
    assert (float(mark["cx"]) > ridge) == (roof == "the peak") and float(mark["cy"]) > peak


def test_the_roof_is_what_the_ports_or_the_links_allow():
    fed, starved = meshloom.compile("gemm:640x640x640"), meshloom.compile("gemm:256x2048x256000", "wormhole")
    figures = [roofline([each.row], each.design.target, each.design.target.dram.gbps) for each in (fed, starved)]
    assert fed.row.limit == "compute" and "as their ports feed them" in figures[0].sentence
    assert starved.row.limit == "links" and "links" in figures[1].sentence
    assert all(styled(figure, "ceiling") for figure in figures)


def test_a_kernel_that_counts_no_multiply_adds_does_not_move_the_peak(product):
    kernel = replace(product.row, macs=0, gflops=100.0, pct_of_peak=0.001)
    figure = roofline([product.row, kernel], product.design.target, 50)
    assert "peak 6.14T/s" in {each.text for each in styled(figure, "ink")}


def test_a_network_of_short_layers_is_limited_by_reconfiguring(network):
    assert overview(network.section).limited_by.startswith("Of the time: reconfiguring")
    total = replace(network.total, reconfigure_cycles=0)
    limit = overview(network.section._replace(total=total)).limited_by
    assert "reconfiguring" not in limit and "The slowest layer, <script>, takes" in limit


def test_the_roof_is_that_of_the_tier_in_use():
    result = meshloom.compile("gemm:64x64x64", "sn40l", par=1, tier=dict.fromkeys("ABC", "ddr"))
    assert f"{result.design.target.capacity_dram.gbps:,g} GB/s" in result._repr_html_()


def test_intervals_that_were_not_kept_are_not_drawn_as_stalls():
    cycles = 10 * COLUMNS
    whole = timeline([StageTime("a", 0, 0, 0, cycles, 200, ((100, 200), (900, 1000)))], cycles)
    assert extent(whole, "busy4") == [(10, 20), (90, 100)] and extent(whole, "stalled") == [(0, COLUMNS)]
    assert not whole.note and not styled(whole, "unknown")
    cut = timeline([StageTime("a", 0, 0, 0, cycles, 2020, ((100, 200), (900, 1000)))], cycles)
    assert extent(cut, "stalled") == [(0, 100)] and extent(cut, "unknown") == [(100, COLUMNS)]
    assert "first 2 busy intervals" in cut.note and "50% of the run" in cut.sentence


def test_a_long_timeline_keeps_the_busiest_stage_of_each_level():
    stages = [StageTime(f"s{n}", 0, n % 3, 0, 1000, n, ((0, n),)) for n in range(1, 900)]
    figure = timeline(stages, 1000)
    assert {"s897", "s898", "s899"} <= {each.text for each in styled(figure, "ink")}
    assert "13 of 899 stages" in figure.note


def test_layers_are_ranked_and_their_names_stay_text(network, names):
    backwards = network.section._replace(entries=network.entries[::-1])
    layers = chapters(Report([backwards]))[0].figures[0]
    assert [line[0].name for line in layers.table.lines] == names
    text = page(Report([backwards.named("a\x1b\ud800")]))
    assert text.count("<script") == 1 and "<img" not in text and b"a\\x1b\\ud800" in text.encode()
    for drawing in re.findall("<svg.*?</svg>", text, re.DOTALL):
        assert {each.tag for each in ElementTree.fromstring(drawing).iter()} <= {
            "svg",
            "path",
            "circle",
            "text",
            "title",
        }


def test_a_networks_share_of_peak_counts_all_its_time(network):
    peak = meshloom.load_target("plasticine").peak_macs(meshloom.Precision.Fp32)
    assert overview(network.section).pct_of_peak == pytest.approx(
        100 * network.total.macs / network.total.cycles / peak
    )


def test_targets_stand_side_by_side_with_the_fastest_first():
    results = [meshloom.compile("gemm:96x128x64", each, par=4) for each in ("plasticine", "plasticine-sara")]
    first, *others = chapters(Report([each.section for each in results]))
    assert results[1].row.time_us < results[0].row.time_us and len(others) == 2
    assert [line[1] for line in first.figures[0].table.lines] == ["plasticine-sara", "plasticine"]
    assert "fastest on plasticine-sara" in first.figures[0].sentence


def test_a_wrong_simulation_is_marked(product):
    row = replace(product.row, simulation=replace(product.row.simulation, matches_reference=False))
    section = product.section._replace(entries=(product.section.entries[0]._replace(row=row),))
    assert ['class="alarming"' in fragment(Report([each])) for each in (product.section, section)] == [False, True]


def test_thousands_of_layers_make_a_small_page(network):
    section = network.section._replace(entries=network.entries * 1000)
    text = page(Report([section]))
    assert len(text) < 500_000 and "The 500 slowest are listed" in text


@pytest.mark.parametrize("target", ["plasticine", "cgra-4x4"])
def test_loops_of_every_kind_have_a_page(target):
    jobs = [Job(*seven_loop(name)[:2]) for name in list(SEVEN_LOOPS)[:2]] + [Job(*example("histogram", 16))]
    jobs.append(Job(python("def same(n):\n    return n\n", n=0), {"n": 0}))
    for job in jobs:
        result = meshloom.compile(job, target)
        for each in (result, result.simulate()):
            (chapter,) = chapters(Report([each.section]))
            assert all(figure.sentence.endswith(".") for figure in chapter.figures)
            assert not re.search(r"\b(nan|None|inf)\b", each._repr_html_())


def test_ticks_are_round_and_inside_their_scale():
    assert Scale(0, 1100, 0, 1).ticks() == [0, 200, 400, 600, 800, 1000]
    assert Scale(3, 70, 0, 1, logarithmic=True).ticks() == [5, 10, 20, 50]
    for values in ([0], [5, 5], [1e-3, 1e12], [0, 1e9], [1, 11]):
        scale = spanning(values, 0, 100)
        assert 2 <= len(scale.ticks()) <= 7
        assert all(0 <= scale(each) <= 100.001 for each in (*values, *scale.ticks()))


def test_a_sweep_of_a_language_model_draws_throughput_against_latency():
    named = {"workload": "m", "target": "t", "status": "ok"}
    points = tuple(
        Point(point=n, settings={"batch": 4**n}, time_us=1e3 + 4**n, tokens_per_s=4**n * 1e6 / (1e3 + 4**n), **named)
        for n in range(6)
    )
    figure = sweep_chapter(Sweep("s", "m", ("batch",), points)).figures[0]
    marks = sorted((float(each.attributes["cx"]), -float(each.attributes["cy"])) for each in styled(figure, "mark"))
    assert "come at batch=1024" in figure.sentence and len(marks) == 6
    assert [height for _, height in marks] == sorted(height for _, height in marks)
