"""A published model, downloaded by name: microsoft/resnet-50 (He et al., arXiv:1512.03385)."""

import warnings

import numpy as np
import pytest
import torch

import jaxtrust as jt
from tests.converters.torch_models import assert_same_function


@pytest.mark.slow
def test_resnet_50_converts_matches_and_is_attacked():
    with warnings.catch_warnings(action="ignore"):
        import transformers

        module = transformers.ResNetForImageClassification.from_pretrained("microsoft/resnet-50")
    x = np.random.default_rng(0).random((2, 3, 64, 64), np.float32)

    def labels_of(images):
        return module(torch.tensor(images)).logits.argmax(1).numpy()

    network = jt.convert(module, example=x)
    assert (network.num_parameters, network.notes) == (module.num_parameters(), ())
    assert_same_function(network, lambda images: module(images).logits, x, tolerance=1e-3)

    result = jt.attacks.apgd(network, x, labels_of(x), eps=8 / 255, loss="ce", num_steps=10)
    assert np.abs(result.adversarial - x).max() <= 8 / 255 + 1e-6
    assert (labels_of(result.adversarial) != labels_of(x)).all()
