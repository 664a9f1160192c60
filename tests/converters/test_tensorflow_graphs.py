"""SavedModels, functions and modules, against TensorFlow."""

import shutil
import subprocess
import sys
from pathlib import Path

import hypothesis.strategies as st
import jax
import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from keras import layers
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

import jaxtrust as jt
from jaxtrust.models import ExampleNeededError
from jaxtrust_converters.tensorflow._safety import _is_harmless

RNG = np.random.default_rng(0)
X = RNG.normal(size=(5, 4)).astype(np.float32)
SPEC = tf.TensorSpec((None, 4))


class Linear(tf.Module):
    def __init__(self):
        self.w = tf.Variable(RNG.normal(size=(4, 3)).astype(np.float32))

    def __call__(self, x):
        return tf.nn.softmax(tf.nn.gelu(x @ self.w))


def save(fn, folder, module=None):
    module = module or tf.Module()
    module.fn = tf.function(fn, input_signature=[SPEC], autograph=False)
    tf.saved_model.save(module, str(folder))
    return folder


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    module = Linear()
    return save(lambda x: module(x), tmp_path_factory.mktemp("saved"), module), module


FORMS = {
    "folder": lambda folder, module: jt.load(folder),
    "graph file": lambda folder, module: jt.load(folder / "saved_model.pb"),
    "loaded": lambda folder, module: jt.convert(tf.saved_model.load(str(folder))),
    "module": lambda folder, module: jt.convert(module, example=X[:1]),
    "function": lambda folder, module: jt.convert(module.fn),
    "batch of two": lambda folder, module: jt.convert(
        tf.function(module.__call__, autograph=False).get_concrete_function(X[:2])
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_matches_tensorflow(saved, form):
    network = FORMS[form](*saved)
    np.testing.assert_allclose(network(X), saved[1](X), atol=1e-6)
    assert network.graph.logits < len(network.graph.nodes) - 1
    assert "folds batch norm" in network.notes[-1]


@pytest.mark.slow
def test_an_exported_keras_model_has_the_source_s_gradients(tmp_path):
    x = keras.Input((6, 6, 2))
    y = layers.Conv2D(4, 3, padding="same", dilation_rate=2)(x)
    y = layers.BatchNormalization(moving_mean_initializer="random_normal")(y)
    y = layers.Reshape((9, 4))(layers.MaxPooling2D()(layers.Dropout(0.5)(y)))
    y = layers.LayerNormalization()(layers.MultiHeadAttention(2, 3)(y, y) + y)
    model = keras.Model(x, layers.Dense(3, "gelu")(layers.GlobalAveragePooling1D()(y)))
    model.export(tmp_path, verbose=False)
    network, images = jt.load(tmp_path), tf.constant(RNG.normal(size=(3, 6, 6, 2)), tf.float32)
    with tf.GradientTape() as tape:
        tape.watch(images)
        total = tf.reduce_sum(model(images))
    found = jax.jit(jax.grad(lambda x: network(x).sum()))(images.numpy())
    np.testing.assert_allclose(found, tape.gradient(total, images), atol=1e-5)


def test_one_of_several_inputs_and_outputs_is_named():
    fn = tf.function(lambda a, b: {"sum": a + b, "product": a * b}, autograph=False)
    example = {"a": X[:2], "b": X[2:4]}
    with pytest.raises(jt.InputError, match=r"several outputs \('product', 'sum'\)"):
        jt.convert(fn, example=example, input="b")
    network = jt.convert(fn, example=example, input="b", output="product")
    np.testing.assert_allclose(network(X), X[:1] * X, rtol=1e-6)
    assert "['a'] are held" in network.notes[0]


def test_an_example_is_needed_and_must_fit(saved):
    with pytest.raises(ExampleNeededError):
        jt.convert(Linear())
    for model in (Linear(), saved[1].fn):
        with pytest.raises(jt.InputError, match="example") as misfit:
            jt.convert(model, example=X[:, :3])
        assert type(misfit.value) is jt.InputError


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (lambda x: x - tf.reduce_mean(x, 0, keepdims=True), "does not match TensorFlow"),
        (lambda x: tf.math.lgamma(tf.cumsum(x, 1)), "CumSum.*Lgamma"),
    ],
)
def test_what_cannot_be_converted_is_refused(fn, message):
    with pytest.raises(jt.UnsupportedError, match=message):
        jt.convert(tf.function(fn, input_signature=[SPEC], autograph=False))


def test_an_export_that_is_wrong_only_for_negative_inputs_is_refused():
    halved = tf.function(lambda x: tf.cast(tf.cast(x, tf.int32) // 2, tf.float32), autograph=False)
    with pytest.raises(jt.UnsupportedError, match="does not match TensorFlow"):
        jt.convert(halved, example=abs(X))


def test_a_model_that_writes_a_file_is_never_run(tmp_path):
    def fn(x):
        tf.io.write_file(str(tmp_path / "written"), "text")
        return x * 2

    folder = save(fn, tmp_path / "model")
    for source in (folder, tf.saved_model.load(str(folder))):
        with pytest.raises(jt.UnsupportedError, match=r"WriteFile\. It was not run"):
            jt.convert(source)
    assert not (tmp_path / "written").exists()


def test_the_checkpoint_s_ops_are_allowed_only_where_nothing_calls_them(saved, tmp_path):
    folder = shutil.copytree(saved[0], tmp_path / "model")
    proto = SavedModel.FromString((folder / "saved_model.pb").read_bytes())
    names = [each.signature.name for each in proto.meta_graphs[0].graph_def.library.function]
    saver = next(name for name in names if "_traced_save" in name)
    proto.meta_graphs[0].object_graph_def.concrete_functions[saver].bound_inputs.append(0)
    (folder / "saved_model.pb").write_bytes(proto.SerializeToString())
    with pytest.raises(jt.UnsupportedError, match="SaveV2"):
        jt.load(folder)


def test_ops_that_reach_outside_are_not_harmless():
    ops = {
        *("DebugIdentityV2", "EagerPyFunc", "ImmutableConst", "InitializeTableFromTextFileV2"),
        *("MatchingFiles", "PrintV2", "PyFunc", "PyFuncStateless", "ReadFile", "RestoreV2"),
        *("SaveDataset", "SaveV2", "Send", "TFRecordDataset", "WriteFile", "NoSuchOp"),
        "QueueDequeueV2",
    }
    assert [op for op in ops if _is_harmless(op)] == []


@given(st.sampled_from(["saved_model.pb", "variables/variables.index"]), st.floats(0, 0.99))
def test_a_file_that_is_cut_short_is_refused_in_one_line(saved, tmp_path_factory, name, share):
    folder = shutil.copytree(saved[0], tmp_path_factory.mktemp("cut") / "model")
    content = (folder / name).read_bytes()
    (folder / name).write_bytes(content[: int(share * len(content))])
    with pytest.raises(jt.InputError, match="Copy") as refusal:
        jt.load(folder)
    assert "\n" not in str(refusal.value)


@pytest.mark.slow
def test_the_command_converts_a_folder_without_tensorflow_s_log(saved, tmp_path, monkeypatch):
    monkeypatch.delenv("TF_ENABLE_ONEDNN_OPTS")
    command = [Path(sys.executable).with_name("jaxtrust"), "convert", saved[0], tmp_path / "m.jt"]
    run = subprocess.run(command, capture_output=True, text=True)
    assert (run.returncode, run.stderr) == (0, "")
    np.testing.assert_allclose(jt.load(tmp_path / "m.jt")(X), saved[1](X), atol=1e-6)
