"""The last step of a pipeline: its layers, and how its scores become probabilities."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from sklearn import linear_model, svm
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.neural_network import MLPClassifier

from jaxtrust.core.data import to_numpy
from jaxtrust.models import GraphBuilder, Init, Value

Head = Callable[[GraphBuilder, Value], Value]

_ACTIVATIONS = {"identity": None, "logistic": "sigmoid", "relu": "relu", "tanh": "tanh"}
_LOGISTIC = (linear_model.LogisticRegression, linear_model.LogisticRegressionCV)
_KERNEL_MACHINES = (svm.SVC, svm.NuSVC)
_SUPPORTED = {
    MLPClassifier,
    LinearDiscriminantAnalysis,
    linear_model.Perceptron,
    linear_model.RidgeClassifier,
    linear_model.RidgeClassifierCV,
    linear_model.SGDClassifier,
    svm.LinearSVC,
    *_LOGISTIC,
    *_KERNEL_MACHINES,
}


def objection(model: Any) -> str | None:
    """Says why `model` cannot be converted exactly, if it cannot."""
    if type(model) not in _SUPPORTED:
        return "no supported classifier"
    if getattr(getattr(model, "_label_binarizer", None), "y_type_", "").startswith("multilabel"):
        return "it gives several labels a row"
    if len(model.classes_) < 2:
        return "it has a single class"
    if type(model) not in _KERNEL_MACHINES:
        return None
    if model.kernel != "linear":
        return "only the linear kernel is converted"
    if len(model.classes_) > 2:
        return "its classes vote in pairs, which no scores can stand for; use LinearSVC"
    if hasattr(model, "predict_proba"):
        return "its probabilities can disagree with its labels; fit it without `probability`"
    return None


def add_scores(builder: GraphBuilder, model: Any, x: Value) -> Value:
    """Adds the layers that give one score a class, or a single one for two classes."""
    if type(model) is not MLPClassifier:
        kernel = np.atleast_2d(to_numpy(model.coef_)).T
        has_bias = getattr(model, "fit_intercept", True)
        bias = [np.broadcast_to(model.intercept_, kernel.shape[1])] if has_bias else []
        return _layer(builder, x, [kernel, *bias], "zeros")
    activation = _ACTIVATIONS[model.activation]
    for depth, (kernel, bias) in enumerate(zip(model.coefs_, model.intercepts_, strict=True)):
        x = builder.op(activation, x) if depth and activation else x
        reach = math.sqrt((2 if activation == "sigmoid" else 6) / sum(kernel.shape))
        x = _layer(builder, x, [kernel, bias], ("uniform", -reach, reach))
    return x


def add_outputs(builder: GraphBuilder, model: Any, scores: Value) -> Value:
    """Adds what makes `predict_proba` of the scores, or else `decision_function`."""
    is_binary = scores.shape == (1,)
    if not hasattr(model, "predict_proba"):
        return builder.reshape(scores, ()) if is_binary else scores
    if is_binary:
        scores = builder.op("concat", builder.op("neg", scores), scores, axis=0)
    if getattr(model, "loss", None) == "modified_huber":
        return _clipped_shares(builder, scores)
    if is_binary:
        return builder.op("sigmoid", scores)
    if is_one_against_the_rest(model):
        scores = builder.op("neg", builder.op("softplus", builder.op("neg", scores)))
    return builder.op("softmax", scores, axis=0)


def is_one_against_the_rest(model: Any) -> bool:
    """Whether each class has a logistic model of its own, rather than a share of one softmax."""
    if type(model) not in _LOGISTIC:
        return type(model) is linear_model.SGDClassifier
    scheme = getattr(model, "multi_class", "auto")
    return scheme == "ovr" or (scheme != "multinomial" and model.solver == "liblinear")


def _layer(builder: GraphBuilder, x: Value, arrays: list[Any], init: Init) -> Value:
    # Copies, since a device array can share the memory of the estimator's own.
    weights = (builder.weight(np.array(array, np.float64), init=init) for array in arrays)
    return builder.op("dense", x, *weights)


def _clipped_shares(builder: GraphBuilder, scores: Value) -> Value:
    """Gives scores, cut to [-1, 1], as shares of their height above -1; equal ones if all are 0."""
    heights = builder.op("relu", builder.op("add", builder.op("minimum", scores, 1.0), 1.0))
    is_flat = builder.op("equal", builder.op("sum", heights, axes=(0,)), 0.0)
    heights = builder.op("where", is_flat, 1.0, heights)
    return builder.op("div", heights, builder.op("sum", heights, axes=(0,)))
