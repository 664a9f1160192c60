"""Sweeps of the real tasks, against the same jobs run directly."""

import csv
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from sklearn.ensemble import RandomForestClassifier

import jaxtrust as jt

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::jaxtrust.JaxtrustWarning")]

SWEEP = """
[[jobs]]
task = "attack"
model = ["a.jaxtrust", "runs/*/model.jaxtrust"]
data = "test.npz"
eps = [0.05, 0.2]

[[jobs]]
task = "certify"
model = "runs/2/model.jaxtrust"
data = "test.npz"
eps = 0.05
parts = 3

[[jobs]]
task = "privacy"
model = "a.jaxtrust"
members = "test.npz"
non_members = "other.npz"
shadows = 4
epochs = 3
parts = 2

[[jobs]]
task = "attack"
model = "test.npz"
data = "test.npz"
eps = 0.1
"""


def command(folder, *arguments):
    program = Path(sys.executable).with_name("jaxtrust")
    return subprocess.run(
        [program, "sweep", *arguments], cwd=folder, capture_output=True, text=True
    )


def test_results_do_not_depend_on_how_the_jobs_ran(project):
    rng = np.random.default_rng(1)
    np.savez(project / "other.npz", x=rng.random((30, 4), np.float32), y=rng.integers(3, size=30))
    (project / "sweep.toml").write_text(SWEEP)
    assert "9 jobs: 9 pending" in command(project, "sweep.toml", "--dry-run").stdout
    ran = command(project, "sweep.toml", "--out", "out", "--workers=2", "--fail-if=num_failed")
    assert (ran.returncode, "9 jobs: 8 done, 1 failed" in ran.stdout) == (1, True), ran
    assert json.loads(command(project, "--status", "out", "--json").stdout)["num_done"] == 8

    result = jt.sweeps.status(project / "out")
    with (project / "out/results.csv").open() as file:
        rows = list(csv.DictReader(file))
    data, other = (tuple(np.load(project / f"{n}.npz").values()) for n in ("test", "other"))
    for job, row in zip(result.jobs[:6], rows, strict=False):
        direct = jt.attacks.evaluate(jt.load(project / row["model"]), *data, eps=float(row["eps"]))
        stored = jt.load_result(project / f"out/jobs/{row['id']}.json")
        assert float(row["robust_accuracy"]) == direct.robust_accuracy
        assert stored.num_gradients == direct.num_gradients
        np.testing.assert_array_equal(result.load(job).adversarial, direct.adversarial)

    merged = result.load(result.jobs[6])
    direct = jt.certify(jt.load(project / "runs/2/model.jaxtrust"), *data, eps=0.05)
    assert 0 < merged.num_safe < 30
    assert merged.status.tolist() == direct.status.tolist()
    assert merged.provenance.data_hash == direct.provenance.data_hash

    groups = {"members": data, "non_members": other, "shadows": 4}
    recipe = jt.train.named_recipe(epochs=3)
    direct = jt.privacy.membership(jt.load(project / "a.jaxtrust"), recipe=recipe, **groups)
    merged = result.load(result.jobs[7])
    np.testing.assert_array_equal(merged.attacks["lira"].scores, direct.attacks["lira"].scores)
    assert not list((project / "out/parts").iterdir())


def test_split_attacks_and_forests_give_the_verdicts_of_the_whole(project):
    x, y = np.load(project / "test.npz").values()
    source = RandomForestClassifier(3, max_depth=3, random_state=0).fit(x, x[:, 0] > 0.5)
    jt.convert(source).save(project / "forest.jaxtrust")
    np.savez(project / "rows.npz", x=x, y=source.predict(x))
    job = '[[jobs]]\ntask = "{}"\nmodel = "{}.jaxtrust"\ndata = "{}.npz"\neps = 0.2\nparts = 2\n'
    text = job.format("attack", "a", "test") + job.format("certify", "forest", "rows")
    (project / "sweep.toml").write_text(text)
    result = jt.sweep(project / "sweep.toml", out=project / "out", workers=1)
    assert result.num_done == 2, result.summary()

    attacked, certified = map(result.load, result.jobs)
    direct = jt.attacks.evaluate(jt.load(project / "a.jaxtrust"), x, y, eps=0.2)
    assert 0 < direct.robust_accuracy < 1
    np.testing.assert_array_equal(attacked.robust, direct.robust)
    direct = jt.certify(source, x, source.predict(x), eps=0.2)
    assert 0 < direct.num_safe < 30
    assert certified.status.tolist() == direct.status.tolist()
