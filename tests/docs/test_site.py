"""The manual builds in strict mode, lists every public name and fetches nothing."""

import re
import subprocess
import sys

import pytest

from tests.compatibility.surface import stored
from tests.docs.pages import PAGES, ROOT

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    command = [sys.executable, "-m", "mkdocs", "build", "--strict", "--site-dir", folder]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return folder


def test_the_reference_has_every_public_name_and_no_other(site):
    html = "".join(path.read_text() for path in site.glob("api/*.html"))
    anchors = re.findall(r'<h\d id="(jaxtrust[\w.]*)"', html)
    listed = {re.sub(r"^jaxtrust\.[\w.]*\b_[a-z]\w*\.", "", each) for each in anchors}
    public = {name for name in stored() if re.fullmatch(r"[\w.]+", name)}
    results = {name.removesuffix(".to_json") for name in public if name.endswith(".to_json")}
    shared = [name.removeprefix("Result") for name in public if name.startswith("Result.")]
    inherited = {owner + member for owner in results - {"Result"} for member in shared}
    public |= {name.partition(".")[0] for name in public}
    assert public - inherited - listed == set()
    assert listed - public == {"jaxtrust.art"}


def test_the_site_fetches_nothing(site):
    loads = r"""(?:<link[^>]*href=|\bsrc=|url\(|@import )["']?(?:https?:)?//[^\s"')]*"""
    files = [*site.rglob("*.html"), *site.rglob("*.css")]
    assert len(files) > len(PAGES)
    assert [each for path in files for each in re.findall(loads, path.read_text())] == []


def test_the_readme_links_to_every_page_and_notebook():
    links = {ROOT / each for each in re.findall(r"\]\(([^)#]+)", PAGES["README.md"].read_text())}
    assert [path for path in links if not path.exists()] == []
    assert {*ROOT.glob("docs/*.md"), *ROOT.glob("notebooks/*.ipynb")} - links == set()
