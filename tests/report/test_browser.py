"""The page as Chromium lays it out."""

import pytest

import meshloom
from meshloom.report.document import Report
from meshloom.report.html import fragment, page

LAYOUT = """{
    headings: all('h2').map(e => e.textContent),
    cells: all('td.name').map(e => e.textContent),
    active: all('script, img, link, iframe, a, [onerror]').length,
    fetched: frames[0].performance.getEntriesByType('resource').length,
    overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
    smallest: Math.min(...all('svg').map(e => Math.min(e.clientWidth, e.clientHeight))),
    outside: all('svg > *').filter(e => {
        const box = e.getBBox(), view = e.ownerSVGElement.viewBox.baseVal;
        return Math.min(box.x, box.y, view.width - box.x - box.width, view.height - box.y - box.height) < -3
    }).map(e => e.outerHTML),
    paper: style(all('.meshloom')[0]).backgroundColor,
}"""


def brightness(colour):
    return sum(map(int, colour.removeprefix("rgb(").removesuffix(")").split(","))) / 3


@pytest.mark.parametrize(("width", "dark"), [(1200, False), (420, True)])
def test_every_family_and_a_network_lay_out(browse, product, tensix, cgra, network, names, width, dark):
    report = Report([each.section for each in (product, tensix, cgra, network)])
    seen = browse(page(report), LAYOUT, f"--blink-settings=preferredColorScheme={int(not dark)}", width=width)
    assert seen["headings"][:4] == [
        "Side by side modelled",
        "Floor plan placed and routed",
        "Roofline modelled",
        "Timeline simulated",
    ]
    assert "Floor plan of <script> placed and routed" in seen["headings"]
    assert set(names) <= set(seen["cells"])
    assert (seen["active"], seen["fetched"], seen["overflow"], seen["outside"]) == (0, 0, 0, [])
    assert seen["smallest"] > 40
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
    assert seen["headings"][:2] == ["Pareto front modelled", "No design modelled"]
    assert len(seen["marks"]) == 5 and max(seen["marks"]) == len(sweep.front)
    assert (seen["changed"], seen["outside"]) == ([], [])
