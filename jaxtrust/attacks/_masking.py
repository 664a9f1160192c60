"""Tells where gradients are of no use, by holding them against noise, and attacks without them."""

import numpy as np
from jaxtyping import Float

from jaxtrust.attacks import _plans
from jaxtrust.attacks._board import Board, Mask, per_row
from jaxtrust.attacks._boundary import Hops
from jaxtrust.attacks._norms import NORMS
from jaxtrust.attacks._square import Square
from jaxtrust.attacks._views import gives_labels

_NUM_PROBES = 3
# What noise does, as a share of what the gradient runs gained. On sound image models its median is
# at most 0.3; with few inputs, noise does as well as any gradient.
_LOUD_NOISE, _DROWNING_NOISE = 0.3, 0.8
_MANY_INPUTS = 256
# What the runs gained, as a multiple of what the first gradient foretold: 0.3 to 2 on those models.
_KEPT_PROMISES = (0.05, 4)
_SHARE_THAT_TELLS = 0.25
_HOPS = Hops(num_rounds=15)


def suspects(
    board: Board, gains: Float[np.ndarray, "rows targets"], promises: Float[np.ndarray, " rows"]
) -> Mask:
    """Marks the open examples on which the gradient runs, which won `gains`, tell too little."""
    suspect, rows = board.blind, np.flatnonzero(board.open & board.followed)
    if not len(rows) or board.is_late():
        return suspect
    gains = gains[rows]
    noise = np.nan_to_num(_noise_gains(board, rows, gains.shape[1]), nan=np.inf)
    rounding = 1e-4 * np.abs(board.view.scaled(board.subject.scores[rows])).max(axis=1)
    outdone = (noise.max(axis=0) - 1.5 * gains).max(axis=1) > rounding
    loudness, gain = np.abs(noise).max(axis=0)[:, 0] - rounding, gains[:, 0]
    low, high = (share * promises[rows] for share in _KEPT_PROMISES)
    is_odd = outdone | ((loudness > _LOUD_NOISE * gain) & ((gain < low) | (gain > high)))
    if board.points[0].size >= _MANY_INPUTS:
        is_odd |= loudness > _DROWNING_NOISE * gain
    # Values that never had a gradient, on any example, should make no difference.
    numb = ~board.felt[rows].any(axis=0) & (board.region.lower < board.region.upper)[rows].any(0)
    if numb.any():
        is_odd |= (np.abs(_noise_gains(board, rows, 1, numb)[..., 0]) > rounding).any(axis=0)
    if board.view.num_draws == 1 and is_odd.mean() >= _SHARE_THAT_TELLS:
        return board.open
    return suspect


def search_without_gradients(board: Board, among: Mask) -> None:
    """Runs Square if the model gives scores, and HopSkipJump where those are flat."""
    model, rows = board.view.model, np.flatnonzero(among)
    if board.ball.norm == "l1" or not gives_labels(model):
        board.run(Square(_plans.NUM_QUERIES), rows)
    if len(rows) and board.ball.norm != "l1":
        scores = board.view.scaled(board.subject.scores)
        first_leads = np.sort(scores, axis=1)[:, -2] - scores.max(axis=1)
        is_flat = board.leads <= first_leads * (1 - 1e-4)
        _plans.hop_skip_jump(board, _HOPS, rows[(is_flat & board.open)[rows]])


def _noise_gains(
    board: Board, rows: np.ndarray, num_targets: int, moving: np.ndarray | bool = True
) -> Float[np.ndarray, "probes rows targets"]:
    """Gives how far random points on the ball's surface raise each target over the label."""
    centres, lower, upper, radii = (leaf[rows] for leaf in board.region)
    classes = np.column_stack([board.labels[rows], board.rivals[rows, :num_targets]])
    before = np.take_along_axis(board.view.scaled(board.subject.scores[rows]), classes, 1)
    rng, gains = np.random.default_rng([board.seed, 0]), []
    for _ in range(_NUM_PROBES):
        noise = NORMS[board.ball.norm].draw(rng, centres.shape[1:])[None]
        noise = np.sign(noise) if board.ball.norm == "linf" else noise
        points = (centres + moving * noise * per_row(radii, centres)).clip(lower, upper)
        scores = board.view.host_draws(points).mean(axis=1)
        board.num_queries += len(rows) * board.view.num_draws
        with np.errstate(invalid="ignore"):
            change = np.take_along_axis(scores, classes, 1) - before
            gains.append(change[:, 1:] - change[:, :1])
    return np.stack(gains)
