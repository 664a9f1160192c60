"""How converters are found: a third party's, and none of the frameworks by accident."""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import jaxtrust as jt
from jaxtrust.models import GraphBuilder, _converters
from jaxtrust.tasks import TASKS


def test_the_documented_converter_is_found_by_its_entry_point(tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs/extending.md").read_text()
    (tmp_path / "centroids.py").write_text(re.search(r"# centroids.py\n(.*?)```", page, re.S)[1])
    (info := tmp_path / "centroids-1.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: centroids\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[jaxtrust.converters]\nx = centroids:CONVERTER\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(_converters, "converters", _converters.converters.__wrapped__)
    from centroids import Centroids

    model = jt.convert(Centroids([[0, 0], [2, 2]]))
    assert model.predict([[0.9, 1.0], [1.0, 1.1]]).tolist() == [0, 1]


def test_a_saved_model_opens_with_no_framework(tmp_path):
    (tmp_path / "mine.py").write_text("import jax\ndef model(x): return jax.nn.relu(x) - 1\n")
    source, saved = Path(f"{tmp_path}/mine.py:model"), tmp_path / "model.jt"
    TASKS["convert"](model=source, destination=saved, input_shape="2").run()
    script = f"""
import sys, jaxtrust
print(jaxtrust.load({str(saved)!r})([-3.0, 3.0]).tolist())
print({{"art", "flax", "keras", "onnx", "sklearn", "tensorflow", "torch"}} & set(sys.modules))
"""
    assert (
        subprocess.check_output([sys.executable, "-c", script], text=True) == "[-1.0, 2.0]\nset()\n"
    )
    with pytest.raises(jt.InputError, match="would be lost"):
        TASKS["convert"](model=saved, destination=saved).run()


def test_the_builders_layers_match_numpy():
    x, builder = np.random.default_rng(0).normal(size=(3, 1, 4, 4, 2)), GraphBuilder((1, 4, 4, 2))
    pools = (pool_fn(builder.input, (2, 2)) for pool_fn in (builder.max_pool, builder.average_pool))
    normed = builder.batch_norm(
        builder.op("add", *pools), [1, 2], [3, 4], [5, 6], [4, 9], epsilon=0
    )
    windows = x.reshape(3, 2, 2, 2, 2, 2)
    expected = (windows.max((2, 4)) + windows.mean((2, 4)) - [5, 6]) / [2, 3] * [1, 2] + [3, 4]
    found = builder.build(builder.flatten(normed))(x)
    np.testing.assert_allclose(found, expected.reshape(3, 8), atol=1e-5)
