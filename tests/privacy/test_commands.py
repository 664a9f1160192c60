"""The privacy commands' options, run as their tasks."""

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import torch

import jaxtrust as jt
from jaxtrust.tasks import TASKS
from jaxtrust.train import named_recipe


@pytest.fixture
def files(target, groups, tmp_path):
    for name, (x, y) in zip(("members", "non_members"), groups, strict=False):
        np.savez(tmp_path / f"{name}.npz", x=x, y=y)
    paths = {name: tmp_path / f"{name}.npz" for name in ("members", "non_members")}
    return {"model": target.save(tmp_path / "model.jaxtrust"), **paths}


@pytest.mark.slow
def test_shadows_are_saved_once_and_answer_for_unlabelled_records(files, groups, tmp_path):
    recipe = {"learning_rate": 0.01, "epochs": 25, "batch_size": 50, "shadows": 8}
    first = TASKS["privacy"](**files, **recipe, save_shadows=tmp_path / "s.npz").run()
    np.savetxt(tmp_path / "new.csv", np.vstack([groups[0][0], groups[2][0]]), "%.9g", ",")
    new = {"infer": tmp_path / "new.csv", "unlabelled": True, "answers": tmp_path / "answers.csv"}
    again = TASKS["privacy"](**files, **new, load_shadows=tmp_path / "s.npz", plots=tmp_path).run()
    assert again.figures() == first.figures()
    answers = pd.read_csv(new["answers"])
    assert answers.member[:200].mean() > answers.member[200:].mean() + 0.1
    assert len(list(tmp_path.glob("*.png"))) == 6


@pytest.mark.parametrize(
    ("options_fn", "message"),
    [
        (lambda files: {"save_shadows": files["members"]}, "would be lost"),
        (lambda files: {"infer": files["members"]}, "--answers"),
        (lambda files: {"load_shadows": files["members"], "epochs": 3}, "trains nothing"),
        (lambda files: {"load_shadows": files["members"]}, "no shadow models"),
        (lambda files: {"momentum": 0.9}, "--optimizer sgd"),
        (lambda files: {"attacks": "loss,lyra"}, "Did you mean 'lira'"),
    ],
)
def test_bad_options_are_refused_before_the_work(files, options_fn, message):
    with pytest.raises(jt.InputError, match=message):
        TASKS["privacy"](**files, **options_fn(files)).run()


def test_saved_outputs_are_read_from_tables_or_named_arrays(target, audited, tmp_path):
    wanted = jt.privacy.membership(target, **audited, attacks="loss")
    x, y = map(np.concatenate, zip(*audited.values(), strict=True))
    table, is_member = (
        pd.DataFrame(target(x), columns=[*"abcd"]).assign(label=y),
        np.arange(400) < 200,
    )
    paths = {name: tmp_path / f"{name}.csv" for name in audited}
    for path, rows in zip(paths.values(), (is_member, ~is_member), strict=True):
        table[rows].to_csv(path, index=False)
    np.savez(tmp_path / "all.npz", z=target(x), y=y, seen=is_member)
    for options in (paths, {"file": tmp_path / "all.npz", "arrays": "z,y,seen"}):
        found = TASKS["privacy-outputs"](**options, attacks="loss").run()
        np.testing.assert_allclose(found.log_odds, wanted.log_odds, atol=1e-4)
    with pytest.raises(jt.InputError, match="must hold 1 for a member"):
        TASKS["privacy-outputs"](file=tmp_path / "all.npz", arrays="z,seen,y").run()


def test_the_sample_of_sorted_outputs_follows_the_seed(tmp_path):
    z, y = np.random.default_rng(0).normal(size=(400, 2)), np.arange(400) // 200
    z[np.arange(400), y] += 3
    np.savez(tmp_path / "all.npz", z=z, y=y, seen=np.arange(400) % 2)
    paths = {name: tmp_path / f"{name}.npz" for name in ("members", "non_members")}
    for start, path in enumerate(paths.values()):
        np.savez(path, x=z[start::2], y=y[start::2])
    for options in (paths, {"file": tmp_path / "all.npz", "arrays": "z,y,seen"}):
        tasks = (
            TASKS["privacy-outputs"](**options, limit=50, attacks="loss", seed=seed)
            for seed in (0, 1)
        )
        first, second = (each.run() for each in tasks)
        assert set(first.log_odds) != set(second.log_odds)


@pytest.mark.parametrize(
    ("name", "more"), [("Adam", {}), ("AdamW", {}), ("SGD", {"momentum": 0.9})]
)
def test_a_named_optimizer_steps_as_pytorchs(name, more):
    ours = named_recipe(optimizer=name, learning_rate=0.1, weight_decay=0.3, **more).optimizer
    weights, theirs = jnp.array([1.0, -2.0]), torch.tensor([1.0, -2.0], requires_grad=True)
    state, optimizer = (
        ours.init(weights),
        getattr(torch.optim, name)([theirs], 0.1, weight_decay=0.3, **more),
    )
    for gradient in ([0.5, 0.1], [-1.0, 0.2]):
        updates, state = ours.update(jnp.array(gradient), state, weights)
        weights, theirs.grad = weights + updates, torch.tensor(gradient)
        optimizer.step()
    np.testing.assert_allclose(weights, theirs.detach(), atol=1e-5)
