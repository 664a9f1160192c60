"""The published attacks as plans: which runs to make, in which order."""

import numpy as np

from jaxtrust.attacks._ascent import Ascent
from jaxtrust.attacks._auto_pgd import AutoPGD
from jaxtrust.attacks._board import Board
from jaxtrust.attacks._boundary import Hops, hop
from jaxtrust.attacks._fab import Fab
from jaxtrust.attacks._losses import ANY_CLASS, LOSSES
from jaxtrust.attacks._sparse_pgd import SparsePGD
from jaxtrust.attacks._square import Square

NUM_STEPS = 100
NUM_TARGETS = 9
NUM_QUERIES = 5000
_NUM_IN_L1 = 5


def quick(board: Board) -> None:
    """Ten gradients: less than one layer's bounds cost, and enough for most that can be broken."""
    board.run(Ascent(9), np.flatnonzero(board.open))


def pgd(
    board: Board, *, num_steps: int, size: float, random_start: bool = True, num_restarts: int = 1
) -> None:
    """Steps of `size` radii on the cross-entropy."""
    method = Ascent.plain(num_steps, size, random_start=random_start)
    board.run(method, np.tile(np.flatnonzero(board.open), num_restarts))


def apgd(
    board: Board,
    *,
    losses: tuple[str, ...],
    num_steps: int = NUM_STEPS,
    num_restarts: int = 1,
    num_targets: int = NUM_TARGETS,
    narrows: bool = True,
) -> None:
    """Every example's first run, then every second run, and so on."""
    rows, is_l1 = np.flatnonzero(board.open), board.ball.norm == "l1"
    anything = np.full((1, len(rows)), ANY_CLASS)
    aims = [
        board.rivals[rows, :num_targets].T if each == "targeted" else anything for each in losses
    ]
    kinds = [
        np.full_like(aim, list(LOSSES).index(each)) for each, aim in zip(losses, aims, strict=True)
    ]
    targets, kind = (np.tile(np.concatenate(each).ravel(), num_restarts) for each in (aims, kinds))
    method = SparsePGD(num_steps, narrows) if is_l1 else AutoPGD(num_steps)
    board.run(method, np.resize(rows, len(targets)), targets, losses=kind)


def fab(board: Board, *, num_steps: int = NUM_STEPS, num_targets: int = NUM_TARGETS) -> None:
    """A run towards each of the likeliest other classes."""
    rows = np.flatnonzero(board.open)
    targets = board.rivals[rows, :num_targets].T.ravel()
    board.run(Fab(num_steps), np.resize(rows, len(targets)), targets)


def square_plan(
    board: Board, *, num_queries: int = NUM_QUERIES, num_restarts: int = 1, **shares: float
) -> None:
    """A random search on each example."""
    board.run(Square(num_queries, **shares), np.tile(np.flatnonzero(board.open), num_restarts))


def hop_skip_jump(board: Board, hops: Hops, rows: np.ndarray | None = None) -> None:
    """Walks along the boundary from another example, until that is inside the ball."""
    rows = np.flatnonzero(board.open) if rows is None else rows
    if not len(rows):
        return
    x, goal = board.subject.data.x[rows], 0.99 * board.radii[rows]
    options = {"starts": board.others, "seed": board.seed, "is_late_fn": board.is_late}
    found = hop(board.view.model, x, board.ball, hops, near_enough=goal, **options)  # type: ignore[arg-type]
    board.num_queries += found.num_queries
    near = found.distances <= board.radii[rows]
    board.offer(rows[near], board.ball.centres(found.points)[near], np.ones(near.sum()))


def standard_suite(board: Board) -> None:
    """AutoAttack's four stages. Examples that only Square breaks count as masked."""
    is_l1 = board.ball.norm == "l1"
    apgd(board, losses=("ce",), num_restarts=_NUM_IN_L1 if is_l1 else 1)
    apgd(board, losses=("targeted",), num_targets=_NUM_IN_L1 if is_l1 else NUM_TARGETS)
    fab(board)
    survivors = board.open
    square_plan(board)
    # One such example is within the luck of a random search.
    if (gained := survivors & board.closed).sum() > max(1, 0.002 * len(gained)):
        board.masked |= survivors


def randomised_suite(board: Board) -> None:
    """AutoAttack's two stages for models that draw random numbers."""
    apgd(board, losses=("ce", "dlr"))
