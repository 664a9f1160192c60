"""The demo and the audits at full size, and the report in a real browser."""

import json
import shutil

import pytest

pytestmark = pytest.mark.slow

BROWSER_FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-gpu",
    "--disable-quic",
    "--disable-sync",
    "--no-first-run",
]


@pytest.fixture(scope="module")
def demo(run, folder):
    status, out, err = run("demo", "--out", "demo")
    assert status == 0, err
    assert str(folder / "demo/report.html") in out
    return folder / "demo"


def test_the_demo_runs_every_engine_and_accuses_only_the_faulty_mechanism(demo):
    report = json.loads((demo / "report.json").read_text())
    assert report["clean_accuracy"] > 0.9
    assert (
        0.5 < report["certified_accuracy"] <= report["robust_accuracy"] < report["clean_accuracy"]
    )
    assert report["data"]["membership"]["num_shadows"] > 0
    assert [finding["level"] for finding in report["findings"][-2:]] == ["open", "problem"]
    assert " ".join(finding["topic"].split()[0] for finding in report["findings"]) == (
        "accuracy robustness threats privacy property inversion verification certification "
        "mechanism mechanism"
    )
    assert len(report["not_checked"]) == 1


@pytest.mark.parametrize("width", [1280, 360])
def test_the_report_fits_the_screen_and_fetches_nothing(demo, width):
    from playwright.sync_api import sync_playwright

    chromium, address = shutil.which("chromium"), (demo / "report.html").as_uri()
    if chromium is None:
        pytest.skip("chromium is not on PATH")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=BROWSER_FLAGS)
        page, events = browser.new_page(viewport={"width": width, "height": 800}), []
        page.on("request", lambda request: events.append(request.url))
        page.on("console", lambda message: events.append(message.text))
        page.goto(address)
        page.click("summary")
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        loaded = page.evaluate("[...document.images].map(image => image.naturalWidth > 0)")
        assert len(loaded) == 9 + 3 * 4
        assert all(loaded)
        assert [event for event in events if not event.startswith("data:")] == [address]
        browser.close()


def test_an_audit_gives_the_reference_bracket(run, shared_data):
    model = shared_data / "images/cifar10_pgd_cnn.onnx"
    data = model.with_name("cifar10.npz")
    status, out, err = run("audit", model, "--test", data, "--budget", "45", "--json")
    assert status == 0, err
    report = json.loads(out)
    assert report["robust_accuracy"] in (0.47, 0.48)  # AutoAttack leaves 48, and a lucky run 47
    assert 0.3 < report["certified_accuracy"] <= report["robust_accuracy"]
    assert "divided values by 255" in err
