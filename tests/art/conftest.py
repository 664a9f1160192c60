"""One small trained PyTorch model, behind ART's estimator and behind ours."""

import types
import warnings

import numpy as np
import pytest
from sklearn.datasets import load_digits

with warnings.catch_warnings():
    warnings.simplefilter("ignore")
    import torch
    from art.estimators.classification import PyTorchClassifier

    import jaxtrust.art


@pytest.fixture(scope="package")
def digits():
    data = load_digits()
    x, y = (data.images[:, None] / 16).astype(np.float32), data.target
    torch.manual_seed(0)
    nn = torch.nn
    module = nn.Sequential(nn.Conv2d(1, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(144, 10))
    shared = {"input_shape": (1, 8, 8), "clip_values": (0, 1), "preprocessing": (0.3, 0.5)}

    def theirs(module=module, **options):
        optimizer = torch.optim.Adam(module.parameters(), 1e-2)
        options = {**shared, "optimizer": optimizer, "nb_classes": 10, **options}
        return PyTorchClassifier(module, nn.CrossEntropyLoss(), device_type="cpu", **options)

    theirs().fit(x[:600], y[:600], nb_epochs=10)
    ours = jaxtrust.art.Classifier(module, **shared)
    return types.SimpleNamespace(x=x, y=y, module=module, theirs=theirs, ours=ours)
