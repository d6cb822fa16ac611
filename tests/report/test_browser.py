"""The page as Chromium lays it out."""

import json

import pytest
from support.programs import example

import meshloom
from meshloom.jobs import Job
from meshloom.report.document import Report
from meshloom.report.html import fragment, page
from meshloom.report.html.usage import usage

LAYOUT = """{
    headings: all('h2').map(e => e.textContent),
    cells: all('td.name').map(e => e.textContent),
    active: all('script, img, link, iframe, a, [onerror]').length - 1,
    fetched: frames[0].performance.getEntriesByType('resource').length,
    overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
    smallest: Math.min(...all('svg').filter(e => e.checkVisibility())
        .map(e => Math.min(e.clientWidth, e.clientHeight))),
    outside: all('svg > *').filter(e => e.ownerSVGElement.checkVisibility()).filter(e => {
        const box = e.getBBox(), view = e.ownerSVGElement.viewBox.baseVal;
        return Math.min(box.x, box.y, view.width - box.x - box.width, view.height - box.y - box.height) < -3
    }).map(e => e.outerHTML),
    clipped: all('.scrolls').filter(e => e.scrollWidth > e.clientWidth + 1).length,
    text: Math.min(...all('text').filter(e => e.ownerSVGElement.checkVisibility())
        .map(e => parseFloat(style(e).fontSize) * e.getScreenCTM().a)),
    paper: style(all('.meshloom')[0]).backgroundColor,
}"""


def brightness(colour):
    return sum(map(int, colour.removeprefix("rgb(").removesuffix(")").split(","))) / 3


@pytest.mark.parametrize(("width", "dark"), [(1200, False), (390, True)])
def test_every_family_and_a_network_lay_out(browse, product, tensix, cgra, network, names, width, dark):
    report = Report([each.section for each in (product, tensix, cgra, network)])
    seen = browse(page(report), LAYOUT, f"--blink-settings=preferredColorScheme={int(not dark)}", width=width)
    assert seen["headings"][:4] == [
        "Side by side modelled",
        "Floor plan placed and routed",
        "Roofline modelled",
        "Timeline simulated",
    ]
    assert set(names) <= set(seen["cells"])
    assert (seen["active"], seen["fetched"], seen["overflow"], seen["outside"]) == (0, 0, 0, [])
    assert seen["smallest"] > 40 and seen["text"] >= 9.5 and not seen["clipped"]
    assert (brightness(seen["paper"]) < 128) == dark


def test_a_sweep_in_a_notebook_leaves_the_notebook_alone(browse, product):
    sweep = meshloom.sweep("gemm:64x64x64", {"dram.gbps": [1, 50], "par": [1, 4, 4000]})
    probe = '<div class="probe"><h1>a</h1><p class="note limit">b</p><i class="compute">c</i><table><td>d</table></div>'
    script = f"""{{
        ...{LAYOUT},
        marks: all('.pareto svg').map(e => e.querySelectorAll('circle.mark').length),
        changed: (() => {{
            const look = () => all('body, .probe *').map(e =>
                ['color', 'font', 'margin', 'padding', 'display', 'background', '--paint']
                    .map(name => style(e).getPropertyValue(name)).join());
            const before = look();
            all('style').forEach(e => e.remove());
            return look().filter((each, index) => each != before[index]);
        }})(),
    }}"""
    seen = browse(probe + sweep._repr_html_() + fragment(Report([product.section])), script)
    assert seen["headings"][:2] == ["Pareto front modelled", "All points modelled"]
    assert len(seen["marks"]) == 5 and max(seen["marks"]) == len(sweep.front)
    assert (seen["changed"], seen["outside"]) == ([], [])


POINTED = """all('.plan').map(figure => [...figure.querySelectorAll('.unit.%s')].map(e => {
    e.scrollIntoView({block: 'center'});
    const box = e.getBoundingClientRect(), top = page.elementFromPoint(box.x + box.width / 2, box.y + box.height / 2);
    top.dispatchEvent(new PointerEvent('pointerover', {bubbles: true}));
    return figure.querySelector('output').textContent;
}))"""
SENTENCES = "all('.%s > p:first-of-type').map(e => e.textContent)"


def shown(*results):
    return page(Report([each.section for each in results]))


def test_a_units_centre_gives_its_buffers_and_the_most_loaded_link_is_marked(browse, product, tensix):
    script = f"[{POINTED % 'memory'}[0], {POINTED % 'compute'}[1], all('path.busiest').map(e => e.textContent)]"
    pmus, cores, links = browse(shown(product, tensix), script)
    assert len(pmus) == product.row.pmu_used and len(cores) == tensix.row.pcu_used
    for result, details in ((product, pmus), (tensix, cores)):
        for buffer in result.design.phases[0].buffers:
            said = f"buffer {buffer.name}: {'x'.join(map(str, buffer.shape))} {buffer.precision}, depth {buffer.depth}"
            assert sum(said in each for each in details) == len(buffer.units)
    used = usage(tensix.design)
    ((link, load),) = used.loads.most_common(1)
    assert (
        len(links) == 2 and f"carries {load} routes: {next(w.name for w in used.wires if link in w.links)}" in links[1]
    )


def test_the_timeline_says_which_stage_stalls_most_when_and_on_what(browse, product):
    worst = max(product.timeline, key=lambda stage: stage.end - stage.start - stage.busy)
    script = (
        f"[{SENTENCES % 'timeline'}, all('.roomy text.alarm').map(e => e.textContent), all('.roomy .worst').length]"
    )
    (sentence,), lanes, marks = browse(shown(product), script)
    assert f"stalls most, {worst.name}," in sentence and (lanes, marks) == ([worst.name], 1)
    assert f"for {worst.stall.what}, longest from cycle {worst.stall.start:,.0f} to" in sentence
    assert not any(start < worst.stall.end and worst.stall.start < end for start, end in worst.spans)
    assert 0 < worst.stall.end - worst.stall.start <= worst.stall.cycles <= worst.end - worst.start - worst.busy + 1e-6


def test_choosing_a_layer_shows_its_pictures_and_keys_reach_every_detail(browse, network, names):
    script = """(() => {
        const drawn = () => all('.layer h2').filter(e => e.checkVisibility()).map(e => e.firstChild.data.trim());
        const before = drawn();
        all('button').at(-1).click();
        const layer = page.activeElement.parentNode, reached = new Set();
        layer.querySelector('.plan [tabindex="0"]').focus();
        for (const _ of layer.querySelectorAll('.plan title')) {
            page.activeElement.dispatchEvent(new KeyboardEvent('keydown', {key: 'ArrowRight', bubbles: true}));
            if (layer.querySelector('.plan output').textContent == page.activeElement.textContent)
                reached.add(page.activeElement);
        }
        const missed = layer.querySelectorAll('.plan title').length - reached.size;
        return [before, drawn(), layer.querySelector('b').textContent, reached.size > 3, missed];
    })()"""
    own = ["Floor plan", "Timeline"]
    assert browse(shown(network), script) == [own, own * 2, names[-1], True, 0]


def test_targets_are_compared_with_their_precisions_settings_and_ratios(browse):
    targets = [("plasticine", {}), ("plasticine", {"dram.gbps": 3}), ("wormhole", {})]
    results = [meshloom.compile("gemm:64x64x64", name, set=changes, par=2) for name, changes in targets]
    script = "all('.comparison tr:not(.head, .why)').map(row => [...row.cells].map(e => e.textContent))"
    lines = {line[1]: (line[2], line[3], line[6]) for line in browse(shown(*results), script)}
    ratios = [f"{each.row.time_us / min(other.row.time_us for other in results):.2f}x" for each in results]
    assert lines == {
        "plasticine #1": ("fp32", "dram.gbps=51.2", ratios[0]),
        "plasticine #2": ("fp32", "dram.gbps=3.0", ratios[1]),
        "wormhole": ("bf16", "none", ratios[2]),
    }


def test_points_that_overlap_can_all_be_found(browse):
    sweep = meshloom.sweep("gemm:16x16x16", {"links.vector": [2, 3, 4], "clock_ghz": [1, 2]}, par=1)
    script = "(e => [e.textContent, e.querySelectorAll('circle').length, all('.points tr').length])(all('svg')[0])"
    details, marks, lines = browse(page(sweep), script)
    assert marks < 6 == lines - 1 and all(point.label in details for point in sweep.points)


@pytest.mark.parametrize("target", ["plasticine", "cgra-4x4"])
def test_a_loops_page_marks_its_limiting_line(browse, target):
    result = meshloom.compile(Job(*example("saxpy", 4096)), target)
    source, marked = browse(shown(result), "[all('pre > *').length, all('mark').map(e => e.textContent.trim())]")
    assert source == len(result.design.workload.source.text.splitlines()) and marked[0].startswith("for i in")


def test_a_language_model_has_its_throughput_against_its_latency(browse, tmp_path):
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2, "num_hidden_layers": 2}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama", "vocab_size": 64} | sizes))
    result = meshloom.llm(tmp_path, "wormhole", batch=2, prompt=32, generate=1)
    script = f"[{LAYOUT}, all('.roomy circle').map(e => [e.textContent, e.cx.baseVal.value, e.cy.baseVal.value])]"
    seen, marks = browse(page(result.report), script)
    assert seen["headings"][:2] == ["Throughput against latency modelled", "Blocks modelled"] and not seen["outside"]
    (_, limit_x, limit_y), (run, x, y) = marks[1], marks[-1]
    assert f"{result.tokens_per_s:,.1f} a second" in run and x > limit_x and y > limit_y
