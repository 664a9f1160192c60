import jax
import pytest


@pytest.fixture(autouse=True, scope="module")
def _compile_quickly():
    """These tests check logic on tiny images, and XLA's optimiser would take most of their time."""
    name = "jax_disable_most_optimizations"
    before = jax.config.read(name)
    jax.config.update(name, True)
    yield
    jax.config.update(name, before)
