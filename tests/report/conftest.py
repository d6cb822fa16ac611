import html
import json
import os
import re
import shutil
import subprocess

import pytest
from support.programs import example

import meshloom
from meshloom.jobs import Job

FLAGS = [
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    *["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0),
]
NAMES = ["<script>", "=1+1", "</title><img src=x onerror=alert(1)>", "{{ 7 * 7 }} &amp;"]


@pytest.fixture(scope="session")
def product():
    return meshloom.compile("gemm:96x128x64").simulate()


@pytest.fixture(scope="session")
def tensix():
    return meshloom.compile("gemm:128x128x64", "wormhole").simulate()


@pytest.fixture(scope="session")
def cgra():
    return meshloom.compile(Job(*example("saxpy", 16)), "cgra-4x4").simulate()


@pytest.fixture(scope="session")
def names():
    return NAMES


@pytest.fixture(scope="session")
def network(tmp_path_factory):
    """Its layers have names that are markup, or a formula. The first is the slowest."""
    path = tmp_path_factory.mktemp("network") / "layers.csv"
    path.write_text("Layer,M,N,K\n" + "".join(f"{name},{128 >> n},64,32\n" for n, name in enumerate(NAMES)))
    return meshloom.compile(path).simulate()


@pytest.fixture
def browse(tmp_path):
    """Opens a page in a frame of headless Chromium, and gives the value of a script that reads it as `page`."""
    if not (chromium := shutil.which("chromium")):
        pytest.skip("chromium is not on PATH")

    def evaluate(page, script, *flags, width=1200):
        (tmp_path / "outer.html").write_text(
            f'<meta charset="utf-8"><pre></pre><iframe width="{width}" height="900" srcdoc="{html.escape(page)}">'
            "</iframe><script>onload = () => { const page = frames[0].document;"
            "const all = selector => [...page.querySelectorAll(selector)], style = e => frames[0].getComputedStyle(e);"
            f"document.querySelector('pre').textContent = JSON.stringify({script}) }}</script>",
            encoding="utf-8",
        )
        profile, address = f"--user-data-dir={tmp_path / 'profile'}", (tmp_path / "outer.html").as_uri()
        command = [chromium, *FLAGS, *flags, profile, "--dump-dom", address]
        dom = subprocess.run(command, capture_output=True, encoding="utf-8", check=True, timeout=180).stdout
        return json.loads(html.unescape(re.search("<pre>(.*?)</pre>", dom)[1]))

    return evaluate
