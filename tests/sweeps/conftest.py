import numpy as np
import pytest

from tests.small_networks import relu_network


@pytest.fixture(autouse=True)
def own_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.getbasetemp() / "sweep-cache"))
    monkeypatch.setenv("JAXTRUST_PROGRESS", "0")


@pytest.fixture
def project(tmp_path):
    """Holds three models of one architecture, and data for them."""
    rng = np.random.default_rng(0)
    for name in ("a.jaxtrust", "runs/1/model.jaxtrust", "runs/2/model.jaxtrust"):
        shapes = ((4, 8), (8, 3))
        layers = [(np.float32(rng.normal(size=s)), np.zeros(s[1], np.float32)) for s in shapes]
        model = relu_network(layers)
        model.save(tmp_path / name)
    x = rng.random((30, 4), np.float32)
    np.savez(tmp_path / "test.npz", x=x, y=np.asarray(model.predict(x)))
    return tmp_path
