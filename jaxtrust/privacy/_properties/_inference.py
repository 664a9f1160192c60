"""`property_inference`: checks the input, trains the shadows and judges the meta-classifiers."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from jaxtrust.core import (
    InputError,
    UnsupportedError,
    check_choice,
    check_count,
    check_number,
    check_seed,
    digest,
    progress,
    provenance,
    warn,
)
from jaxtrust.core.data import Dataset, as_dataset, example_batch
from jaxtrust.models import Network, as_model
from jaxtrust.privacy._callables import class_names
from jaxtrust.privacy._learned import check_learner
from jaxtrust.privacy._properties._calibration import Meta, combine, fit_meta
from jaxtrust.privacy._properties._judging import is_unlike, trend_p_value
from jaxtrust.privacy._properties._layers import Link, find_chain
from jaxtrust.privacy._properties._meta import METHODS, Views
from jaxtrust.privacy._properties._mixtures import Mixture, Pool, read_mixture
from jaxtrust.privacy._properties._result import PropertyAttack, PropertyResult
from jaxtrust.privacy._properties._study import FEWEST_A_RATIO, Observer, Study, run_study, stacked
from jaxtrust.privacy._shadow_training import Order, settle_training
from jaxtrust.privacy._signals import Answers, gives_probabilities
from jaxtrust.train import Recipe

_SWEEP = tuple(step / 20 for step in range(1, 20))
_USUAL_TRAIN_SIZE = 1000
_USUAL_SHADOWS, _USUAL_A_RATIO = 256, 16
_MOST_QUERIES, _MOST_ANSWERS, _QUERY_SHARE = 1000, 10_000, 0.1
_MOST_WEIGHTS_BY_DEFAULT = {"sorted": 100_000, "deepsets": 20_000}
_MOST_WEIGHTS_IN_ALL = 2**27


@dataclasses.dataclass(frozen=True)
class Attacker:
    """Meta-classifiers that are fitted, and ready for any model of one architecture."""

    observer: Observer
    study: Study
    ratios: tuple[float, ...]
    metas: dict[str, Meta]

    def attack(self, target: Views) -> tuple[dict[str, PropertyAttack], str]:
        """Gives each attack on one model, and the name of the best of those that fit it."""
        attacks = {name: self._judged(name, target) for name in self.metas}
        best = max(attacks, key=lambda name: (attacks[name].fits_model, self.metas[name].merit))
        return attacks, best

    def _judged(self, name: str, target: Views) -> PropertyAttack:
        study, meta, ratios = self.study, self.metas[name], np.array(self.ratios)
        held, truths = meta.probabilities(study.held_out), study.held_out_truths
        confusion = np.zeros((len(ratios), len(ratios)), int)
        np.add.at(confusion, (truths, held.argmax(axis=1)), 1)
        return PropertyAttack(
            name=name,
            ratios=self.ratios,
            probabilities=meta.probabilities(target)[0],
            confusion=confusion,
            p_value=trend_p_value(held @ ratios, truths, ratios, study.shared_luck),
            fits_model=not is_unlike(
                target, study.fitted, study.held_out, weights=meta.needs_weights
            ),
        )


def property_inference(
    model: Any,
    *,
    population: Any,
    of_class: Any = None,
    where: Any = None,
    alteration: Any = None,
    strength: float | None = None,
    ratios: float | Iterable[float] | None = None,
    reference: float = 0.5,
    shadows: int | None = None,
    recipe: Recipe | None = None,
    train_size: int | None = None,
    max_epochs: int | None = None,
    attacks: str | Iterable[str] | None = None,
    learner: Any = None,
    queries: Any = None,
    seed: int = 0,
) -> PropertyResult:
    """Estimates, from the model alone, the share of some kind of record in its training set.

    Shadow models are trained at each ratio, and meta-classifiers learn to tell them apart. The
    answer is only the likeliest of the ratios tried, and holds only if the shadows are trained as
    the model was. Finding no leak proves nothing. See Ganju et al. (2018) and Suri et al. (2023).

    Args:
        model: A `Network`, or anything that `jaxtrust.convert` makes one of.
        population: Records from the source of the training data, for the shadows: `(x, y)`, or a
            PyTorch Dataset or DataLoader. Several times `train_size` is best.
        of_class: Asks for the share of one class, or of the second of two among both. A model
            with two classes needs no property named.
        where: Asks for the share of the records that a condition such as `"sex=Female"`, a function
            of the records, or a mask picks.
        alteration: Asks for the share of records altered by a `"box"`, `"noise"`, `"brightness"` or
            a function of a NumPy batch.
        strength: The box's side, 3 by default; or else a share of the range, 50/255 by default.
        ratios: The shares to try; by default 0.05, 0.10 ... 0.95. One alone is set against
            `reference`.
        reference: The ratio that `against_reference` compares the others with.
        shadows: How many to train in all; by default 16 a ratio, and 256 at least.
        recipe: How the model was trained. Without one, it is chosen as for `membership`.
        train_size: The size of the model's training set. 1,000 is assumed without it.
        max_epochs: The longest training to try when there is no `recipe`.
        attacks: `"all"`, or some of `"query"`, `"kl"`, `"sorted"` and `"deepsets"`. By default all
            that suit the model's layers and size. Two or more are also `"combined"`.
        learner: A scikit-learn classifier, as the meta-classifier of `"query"` and `"sorted"`.
        queries: Records that the model never saw, to ask it about. By default a tenth of
            `population`, up to 1,000, is set aside for that.
        seed: The same seed gives the same result.

    Returns:
        A probability for each ratio, beside each attack's accuracy on held-out shadows.

    Raises:
        InputError: The data does not fit the model, or too few records have the property.
        UnsupportedError: No copy of the model can be trained, or an attack does not suit it.

    >>> import optax
    >>> from jaxtrust.models import GraphBuilder
    >>> from jaxtrust.train import fit
    >>> rng = np.random.default_rng(0)
    >>> x, y = rng.normal(size=(4000, 2)), rng.integers(2, size=4000)
    >>> builder = GraphBuilder((2,))
    >>> untrained = builder.build(builder.dense(builder.input, np.eye(2), np.zeros(2)))
    >>> recipe = Recipe(optimizer=optax.adam(0.1), epochs=20, train_size=200)
    >>> model = fit(untrained, rng.normal(size=(200, 2)), np.arange(200) < 160, recipe=recipe)
    >>> options = {"ratios": 0.8, "shadows": 40, "attacks": "kl"}
    >>> property_inference(model, population=(x, y), recipe=recipe, **options).ratio
    0.8
    """
    seed, reference = check_seed(seed), _check_ratio("reference", reference)
    tried = _check_ratios(ratios, reference)
    usual = max(_USUAL_SHADOWS, _USUAL_A_RATIO * len(tried))
    count = check_count(
        "shadows", usual if shadows is None else shadows, minimum=FEWEST_A_RATIO * len(tried)
    )
    order = Order(count=count, recipe=recipe, train_size=train_size, max_epochs=max_epochs)
    network = _trainable(model, population)
    data = as_dataset(population, None, network, name="population")
    asked = None if queries is None else as_dataset(queries, None, network, name="queries")
    mixture = read_mixture(
        data,
        of_class=of_class,
        where=where,
        alteration=alteration,
        strength=strength,
        names=class_names(network, data),
        clip=network.clip,
        rng=np.random.default_rng([seed, 0]),
    )
    attacker, settings, notes = prepare(
        network,
        mixture,
        tried,
        order,
        attacks=attacks,
        classifier=learner,
        asked=asked,
        seed=seed,
    )
    found, best = attacker.attack(stacked([attacker.observer.view(network)]))
    if not found[best].fits_model:
        message = (
            "The model's answers or weights lie outside those of all shadow models. Check "
            "`recipe` and `train_size`, that the true share can be among `ratios`, and that the "
            "model was not trained on the queries."
        )
        notes.append(warn(message))
    return PropertyResult(
        provenance=provenance(
            model_hash=network.fingerprint(),
            data_hash=digest(*(each.digest() for each in (data, asked) if each)),
            settings={"property": mixture.words, "ratios": list(tried), **settings},
            seed=seed,
        ),
        notes=(*network.notes, *data.notes, *notes),
        subject=mixture.words,
        reference=reference if reference in tried else None,
        attacks=found,
        best_name=best,
        num_shadows=len(attacker.study.fitted_truths) + len(attacker.study.held_out_truths),
    )


def prepare(
    model: Network,
    mixture: Mixture,
    ratios: tuple[float, ...],
    order: Order,
    *,
    attacks: str | Iterable[str] | None = None,
    classifier: Any = None,
    asked: Dataset | None = None,
    seed: int,
) -> tuple[Attacker, dict[str, Any], list[str]]:
    """Trains the shadows and fits the attacks. Gives their settings and notes too."""
    rng, size = np.random.default_rng([seed, 1]), order.train_size or _USUAL_TRAIN_SIZE
    names, chain, notes = _choose_attacks(model, attacks, order.count, classifier)
    if order.train_size is None:
        notes.append(
            f"Each shadow model is trained on {size:,} records. Give the model's own `train_size`."
        )
    queries, pool = _set_aside(mixture, asked, model.num_classes, rng)
    outputs = model.host_scores(queries.x)
    answers = Answers(outputs, queries.y, gives_probabilities(model, outputs))
    if not np.isfinite(answers.log_odds).all():
        raise InputError(
            "The model's outputs are NaN or infinite for some records. Check its weights and the "
            "data's preprocessing."
        )
    search = Dataset(mixture.x, mixture.y), pool.draw(rng, float(np.median(ratios)), size)[None]
    training, recipe, remarks = settle_training(
        model, order, *search, target=answers, member_share=0.0, train_size=size, rng=rng
    )
    observer = Observer(queries.x, chain, answers.probabilities)
    study = run_study(
        model,
        mixture,
        pool,
        observer,
        ratios=ratios,
        num_shadows=order.count,
        train_size=size,
        training=training,
        target_loss=float(answers.loss.mean()),
        rng=rng,
    )
    metas, known = {}, (study, np.array(ratios))
    with progress("Fitting meta-classifiers", len(names)) as advance:
        for name in names:
            metas[name] = fit_meta(name, *known, classifier=classifier, seed=seed)
            advance(1)
    if len(metas) > 1:
        metas["combined"] = combine(list(metas.values()), *known)
    settings = {"shadows": order.count, "train_size": size, "recipe": recipe, "attacks": names}
    settings |= {
        "queries": len(queries),
        "learner": None if classifier is None else repr(classifier),
    }
    return Attacker(observer, study, ratios, metas), settings, [*notes, *remarks, *study.notes]


def _check_ratio(name: str, value: Any) -> float:
    if (ratio := check_number(name, value)) > 1:
        raise InputError(f"`{name}` takes shares from 0 to 1, got {value!r}. Write 30% as 0.3.")
    return round(ratio, 6)


def _check_ratios(given: Any, reference: float) -> tuple[float, ...]:
    listed = _SWEEP if given is None else list(given) if np.iterable(given) else [given]
    ratios = {_check_ratio("ratios", each) for each in listed}
    ratios |= {reference} if given is None or len(ratios) == 1 else set()
    if len(ratios) < 2:
        raise InputError(
            f"`ratios` needs two shares, or one other than `reference`; got {given!r}."
        )
    return tuple(sorted(ratios))


def _trainable(model: Any, population: Any) -> Network:
    network = as_model(model, lambda: example_batch(population))
    if not isinstance(network, Network) or not network.num_parameters:
        raise UnsupportedError(
            "Property inference trains copies of the model, and this one has no layers that "
            "jaxtrust can train. Membership and attribute inference still apply to it."
        )
    return network


def _choose_attacks(
    model: Network, given: Any, num_shadows: int, classifier: Any
) -> tuple[list[str], Sequence[Link], list[str]]:
    """Gives the attacks to run, the layers that they read, and notes on those left out."""
    chain, size = find_chain(model), model.num_parameters
    listed = METHODS if given in (None, "all") else [given] if isinstance(given, str) else given
    names = list(dict.fromkeys(check_choice("attacks", each, METHODS) for each in listed))
    if classifier is not None:
        check_learner("learner", classifier)
        names = [name for name in names if given is not None or METHODS[name].features_fn]
        if not any(METHODS[name].features_fn for name in names):
            raise InputError('`learner` serves the attacks "query" and "sorted". Name one.')
    obstacles = {}
    for name in (name for name in names if METHODS[name].needs_weights):
        if chain is None:
            obstacles[name] = "it needs dense or convolutional layers in a plain chain"
        elif size * num_shadows > _MOST_WEIGHTS_IN_ALL:
            obstacles[name] = "the weights of so many shadow models would not fit in memory"
        elif given is None and size > _MOST_WEIGHTS_BY_DEFAULT[name]:
            obstacles[name] = "on so large a model it runs only if named in `attacks`"
    notes = [f'The attack "{name}" was left out: {why}.' for name, why in obstacles.items()]
    if notes and given not in (None, "all"):
        raise UnsupportedError(f'{notes[0].replace("was left out", "cannot run")} Use "query".')
    if not (names := [name for name in names if name not in obstacles]):
        raise InputError("`attacks` names none. Leave it out for the usual ones.")
    reads_weights = any(METHODS[name].needs_weights for name in names)
    return names, (chain or ()) if reads_weights else (), notes


def _set_aside(
    mixture: Mixture, asked: Dataset | None, num_classes: int, rng: np.random.Generator
) -> tuple[Dataset, Pool]:
    """Gives the queries, and the records that are left for training."""
    most = min(_MOST_QUERIES, max(16, _MOST_ANSWERS // num_classes))
    if asked is not None:
        return asked.take(rng.permutation(len(asked))[:most]), mixture.pool
    total = sum(map(len, mixture.pool.strata))
    aside, rest = mixture.pool.split(min(_QUERY_SHARE, most / total))
    rows = rng.permutation(np.concatenate(aside.strata))[:most]
    if aside.twins:  # each record both ways, so that their difference shows the alteration alone
        rows = np.concatenate([rows[::2], rows[::2] + aside.twins])
    return Dataset(mixture.x[rows], mixture.y[rows]), rest
