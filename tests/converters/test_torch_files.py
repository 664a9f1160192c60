"""Exported programs, `.pt2` files, pickled modules and `--weights`."""

import io
import json
import pickle
import subprocess
import sys
import warnings
import zipfile
from pathlib import Path

import hypothesis
import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import strategies as st
from torch import nn

import jaxtrust as jt
from jaxtrust.models import ExampleNeededError
from jaxtrust_converters.torch import CONVERTER
from tests.converters.torch_models import Wrapped, assert_close, batch, outputs_of, randomised

X = batch(3, 2, 4, 4)
GRAPH, WEIGHTS = "models/model.json", "data/weights/model_weights_config.json"


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(2, 2, 3), nn.BatchNorm2d(2), nn.Dropout(0.25))
        self.first, self.tied = nn.Linear(4, 4), nn.Linear(4, 4)
        self.tied.weight = self.first.weight
        self.scale = torch.arange(4.0)

    def forward(self, x):
        y = self.body(x).view(x.shape[0] * 2, -1)
        y[:, 1:].relu_()
        left, right = self.first(y).view(x.shape[0], -1).chunk(2, 1)
        with torch.no_grad():
            scale = self.scale.clamp(max=float("inf")) + 1
        return {"features": left, "logits": self.tied(left * right) * scale}


class Tripwire:
    """Unpickling this creates a file."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


def exported(module, x, **options):
    return torch.export.export(module, (torch.tensor(x),), **options)


def saved(save_fn, item, **options):
    buffer = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):
        save_fn(item, buffer, **options)
    return buffer.getvalue()


def edited(content, member, edit_fn):
    """Gives the archive with one member replaced by `edit_fn` of it."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(content)) as old, zipfile.ZipFile(buffer, "w") as new:
        for name in old.namelist():
            data = old.read(name)
            new.writestr(name, edit_fn(data) if name.endswith(member) else data)
    return buffer.getvalue()


def replaced(content, member, old, new):
    result = edited(content, member, lambda data: data.replace(old.encode(), new.encode()))
    assert new.encode() in result
    return result


def logits_of(module):
    return module.eval()(torch.tensor(X))["logits"].detach().numpy()


@pytest.fixture(scope="module")
def net():
    return randomised(Net()).eval()


@pytest.fixture(scope="module")
def pt2(net):
    return saved(
        torch.export.save, exported(net, X, dynamic_shapes=[{0: torch.export.Dim.DYNAMIC}])
    )


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    path = tmp_path_factory.mktemp("models") / "model.bin"

    def load_fn(content, **options):
        path.write_bytes(content)
        return jt.load(path, **options)

    return load_fn


def test_a_file_gives_the_network_that_its_module_does(net, pt2, load):
    network = load(pt2)
    assert_close(network(X), logits_of(net))
    assert network.fingerprint() == jt.convert(net, example=X).fingerprint()


@pytest.mark.parametrize("rows", [1, 3])
def test_a_program_with_a_fixed_batch_takes_any(net, rows):
    assert_close(jt.convert(exported(net, X[:rows]))(X), logits_of(net))


def test_a_decomposed_program_loads(net, load):
    with warnings.catch_warnings(action="ignore"):
        program = exported(net, X).run_decompositions()
    assert_close(load(saved(torch.export.save, program))(X), logits_of(net))


def test_open_sizes_come_from_the_example(load):
    module, x = Wrapped(lambda _, x: x.mean(2)), batch(2, 3, 5)
    shapes = {"inputs": ({2: torch.export.Dim.DYNAMIC},)}
    content = saved(torch.export.save, exported(module, batch(2, 3, 4), dynamic_shapes=shapes))
    assert_close(load(content, example=x)(x), x.mean(2))
    with pytest.raises(ExampleNeededError):
        load(content)
    with pytest.raises(jt.InputError, match=r"takes rows of shape \(3, None\)"):
        load(content, example=batch(2, 4, 5))


def test_a_program_exported_in_train_mode_is_refused():
    with pytest.raises(jt.UnsupportedError, match="Export in evaluation mode"):
        jt.convert(exported(nn.Dropout(), X))


def test_nothing_in_a_file_is_unpickled_or_evaluated(net, pt2, load, tmp_path):
    mark = tmp_path / "ran"
    content = edited(pt2, "sample_inputs/model.pt", lambda _: saved(torch.save, Tripwire(mark)))
    content = replaced(content, GRAPH, '"Symbol(', f"\"open('{mark}', 'w') and Symbol(")
    assert_close(load(content)(X), logits_of(net))
    for pickled in (
        replaced(content, WEIGHTS, '"use_pickle": false', '"use_pickle": true'),
        saved(torch.save, Tripwire(mark)),
        saved(torch.save, Tripwire(mark), _use_new_zipfile_serialization=False),
    ):
        with pytest.raises(jt.InputError, match="--allow-pickle"):
            load(pickled)
    assert not mark.exists()
    pickle.loads(pickle.dumps(Tripwire(mark)))
    assert mark.exists()


@pytest.mark.parametrize("target", ["torch.ops.aten.from_file.default", "torch.load", "os.getcwd"])
def test_a_file_can_call_only_known_ops(pt2, load, target):
    def retarget(data):
        description = json.loads(data)
        nodes = description["graph_module"]["graph"]["nodes"]
        nodes[-1] |= {"target": target, "inputs": []}
        return json.dumps(description)

    with pytest.raises(jt.UnsupportedError, match=r"cannot convert: .*(from_file|load|getcwd)"):
        load(edited(pt2, GRAPH, retarget))


def test_sizes_are_checked_before_they_are_allocated(pt2, load):
    with pytest.raises(jt.InputError, match=r"weights needs .* over the size limit"):
        load(
            replaced(pt2, WEIGHTS, '"sizes": [{"as_int": 4}', '"sizes": [{"as_int": 4000000000000}')
        )
    padded = saved(torch.export.save, exported(nn.ZeroPad2d(77), X))
    with pytest.raises(jt.InputError, match=r"pad needs .* over the size limit"):
        load(replaced(padded, GRAPH, "[77, 77, 77, 77]", "[7777777, 0, 7777777, 0]"))


def _places(item):
    keys = item if isinstance(item, dict) else range(len(item)) if isinstance(item, list) else ()
    for key in keys:
        if key not in ("tensor_values", "sym_int_values", "stack_trace"):
            yield item, key
            yield from _places(item[key])


@hypothesis.settings(max_examples=40)
@hypothesis.given(
    member=st.sampled_from([GRAPH, WEIGHTS]),
    random=st.randoms(use_true_random=False),
    junk=st.sampled_from([None, -1, 0, 3, 2**70, 0.5, "x", [], {}, {"as_none": True}]),
)
def test_a_damaged_file_loads_or_gets_one_line(pt2, load, member, random, junk):
    def damage(data):
        description = json.loads(data)
        holder, key = random.choice(list(_places(description)))
        holder[key] = junk
        return json.dumps(description)

    try:
        outcome = str(load(edited(pt2, member, damage)))
    except jt.InputError as error:
        outcome = str(error)
    assert len(outcome.splitlines()) == 1


def test_a_pickled_module_loads_only_when_allowed(load):
    module = nn.Linear(4, 2)
    content = saved(torch.save, {"epoch": 3, "model": module})
    with pytest.raises(jt.InputError, match="--allow-pickle"):
        load(content, example=X)
    assert_close(load(content, example=X, allow_pickle=True)(X), outputs_of(module, X))


def test_an_archive_with_pickled_weights_loads_when_allowed(load):
    module = nn.Linear(4, 2, bias=False)
    content = saved(torch.export.save, exported(module, X))
    content = edited(content, "weight_0", lambda _: saved(torch.save, module.weight))
    content = replaced(content, WEIGHTS, '"use_pickle": false', '"use_pickle": true')
    assert_close(load(content, allow_pickle=True)(X), outputs_of(module, X))


@pytest.mark.slow
def test_the_command_converts_code_with_its_weights(net, tmp_path):
    torch.save(net.state_dict(), tmp_path / "net.pt")
    arguments = [f"{__name__}:Net", tmp_path / "net.jt", "--weights", tmp_path / "net.pt"]
    command = [Path(sys.executable).with_name("jaxtrust"), "convert", *arguments]
    root = Path(__file__).parents[2]
    subprocess.run([*command, "--input-shape", "2,4,4"], cwd=root, check=True, capture_output=True)
    assert_close(jt.load(tmp_path / "net.jt")(X), logits_of(net))


def test_files_that_hold_no_graph_say_what_to_do(load):
    state = nn.Linear(4, 2).state_dict()
    for content in (saved(torch.save, state), safetensors.torch.save(state)):
        with pytest.raises(jt.InputError, match=r"model\.py:Net --weights model\.bin"):
            load(content)
    with warnings.catch_warnings(action="ignore"):
        scripted = torch.jit.trace(nn.Linear(4, 2), torch.tensor(X))
    with pytest.raises(jt.UnsupportedError, match="is TorchScript"):
        load(saved(torch.jit.save, scripted))


def _prefixed(state, prefix):
    return {prefix + name: tensor for name, tensor in state.items()}


CHECKPOINTS = {
    "plain": lambda state: saved(torch.save, state),
    "unzipped": lambda state: saved(torch.save, state, _use_new_zipfile_serialization=False),
    "parallel": lambda state: saved(torch.save, {"epoch": 1, "net": _prefixed(state, "module.")}),
    "harness": lambda state: saved(torch.save, {"state_dict": _prefixed(state, "m._orig_mod.")}),
    "safetensors": lambda state: safetensors.torch.save(
        {name: tensor for name, tensor in state.items() if name != "tied.weight"}
    ),
}


@pytest.mark.parametrize("kind", CHECKPOINTS)
def test_weights_load_from_the_usual_checkpoints(net, kind, tmp_path):
    module = CONVERTER.with_weights(Net(), tmp_path, CHECKPOINTS[kind](net.state_dict()))
    np.testing.assert_array_equal(logits_of(module), logits_of(net))


WEIGHT, BIAS = {"weight": torch.ones(2, 4)}, {"bias": torch.ones(2)}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (saved(torch.save, WEIGHT | {"b": torch.ones(2)}), "it lacks 'bias'; the model has no 'b'"),
        (saved(torch.save, BIAS | {"weight": torch.ones(2, 5)}), "size mismatch for weight"),
        (saved(torch.save, {"a": WEIGHT | BIAS, "b": WEIGHT | BIAS}), "no state dict, or several"),
        (saved(torch.save, nn.Linear(4, 2)), "never opens those"),
        (saved(torch.save, WEIGHT | BIAS)[:-30], "not a whole state dict"),
        (safetensors.torch.save(WEIGHT | BIAS)[:-3], "cannot open"),
    ],
    ids=["keys", "shape", "several", "module", "cut", "cut safetensors"],
)
def test_weights_that_do_not_fit_are_refused(content, message, tmp_path):
    with pytest.raises(jt.InputError, match=message):
        CONVERTER.with_weights(nn.Linear(4, 2), tmp_path, content)
