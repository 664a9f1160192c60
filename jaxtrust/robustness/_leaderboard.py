"""`leaderboard`: the user's models among the published ones."""

import dataclasses
import functools
import html
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jaxtrust.core import COLOURS, InputError, Result, new_axes, provenance, write_atomically
from jaxtrust.core.data import quote
from jaxtrust.robustness._entries import Entry, Source, published_entries, read_sources
from jaxtrust.robustness._page import render
from jaxtrust.robustness._published import (
    FULL_FORMS,
    LEADERBOARD_SET,
    as_ata,
    completed,
    published_ata,
    row_of,
)
from jaxtrust.robustness._scores import Scores, compute
from jaxtrust.robustness._tables import CLEAN, Table

if TYPE_CHECKING:
    from matplotlib.axes import Axes


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class LeaderboardResult(Result):
    """Models ranked by the benchmark's scores. They rest on attacks, so none is a proof.

    Attributes:
        entries: The user's models, then the published ones.
        ata: The table that all are scored against.
        attacks: Those that the ranks use, and that the page starts with.
    """

    kind = "leaderboard"
    figure_names = ("cr_ind_avg", "cr_ind_worst")

    entries: tuple[Entry, ...]
    ata: dict[str, Any]
    attacks: tuple[str, ...]

    @functools.cached_property
    def scores(self) -> dict[str, Scores]:
        """Those of each entry that has any of the attacks, by its name."""
        return {
            each.name: compute(
                each.accuracies, [*self.attacks], self.ata, each.seen, each.num_examples
            )
            for each in self.entries
            if each.accuracies.keys() & self.attacks
        }

    @property
    def cr_ind_avg(self) -> float | None:
        """The lowest among the user's models."""
        return min((self.scores[name].cr_ind_avg for name in self._own), default=None)

    @property
    def cr_ind_worst(self) -> float | None:
        """The lowest among the user's models."""
        return min((self.scores[name].cr_ind_worst for name in self._own), default=None)

    def ranking(self, *, worst_case: bool = False) -> list[str]:
        """Gives the names, best first: by CR to 2 decimals, then by stability constant."""

        def order(name: str) -> tuple[float, float]:
            scores = self.scores[name]
            ratio = scores.cr_ind_worst if worst_case else scores.cr_ind_avg
            return -round(ratio, 2), scores.stability_constant or 0

        return sorted(self.scores, key=order)

    def save(self, path: str | PathLike[str]) -> Path:
        """Writes the page, or JSON for `jaxtrust.load_result` if `path` ends in `.json`."""
        if Path(path).suffix.lower() == ".json":
            return super().save(path)
        return write_atomically(path, self._page())

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """Draws the average-case leaderboard, with the user's models picked out."""
        ax, names = new_axes(ax), self.ranking()
        colours = [COLOURS["proof" if name in self._own else "chance"] for name in names]
        ax.barh(range(len(names)), [self.scores[name].cr_ind_avg for name in names], color=colours)
        ax.set_yticks(range(len(names)), names, fontsize="x-small", parse_math=False)
        ax.set(xlabel="CR_ind_avg", ylim=(len(names) - 0.4, -0.6))
        return ax

    @property
    def _own(self) -> list[str]:
        own = (each.name for each in self.entries if not each.is_published)
        return [name for name in own if name in self.scores]

    def _page(self) -> str:
        return render(self.entries, self.ata, self.attacks, self.notes)

    def _repr_html_(self) -> str:
        size = 'width="100%" height="700" title="Leaderboard"'
        return (
            f'<iframe sandbox="allow-scripts" srcdoc="{html.escape(self._page())}" {size}></iframe>'
        )

    def _details(self) -> dict[str, object]:
        rankings = {"ranking": self.ranking(), "worst_case_ranking": self.ranking(worst_case=True)}
        return {**rankings, "scores": self.scores}

    def _describe(self) -> str:
        average, worst = self.ranking(), self.ranking(worst_case=True)
        lines = [f"Ranked {len(average)} model(s) on {', '.join(self.attacks)}."]
        caveats = {each.name: each.notes for each in self.entries if not each.is_published}
        for name in self._own or dict.fromkeys([average[0], worst[0]]):
            scores = self.scores[name]
            lines.append(
                f"{name}: rank {average.index(name) + 1} on average (CR {scores.cr_ind_avg:.2f}), "
                f"and {worst.index(name) + 1} in the worst case (CR {scores.cr_ind_worst:.2f})."
            )
            lines += [f"  {note}" for note in (*caveats.get(name, ()), *scores.notes)]
        return "\n".join([*lines, "Stronger attacks may break more: no score is a proof."])


def leaderboard(results: Any = (), *, ata: Any = None) -> LeaderboardResult:
    """Ranks your models among MultiRobustBench's published ones, on the attacks that all have.

    Args:
        results: Results of `evaluate_bin`, their files or prefixes, or tables of accuracies in the
            benchmark's layout or their files: one, a list, or a dict by name.
        ata: A table in place of the one that the results were scored against, or its file. Without
            "NoAttack", it adds to the published one. Published models appear only under their own.

    Returns:
        The rankings. `save("leaderboard.html")` writes them as one page that needs no server.

    Raises:
        InputError: A file or table is malformed, or no ATA applies to one of the results.

    >>> leaderboard().ranking()[0]
    'Dai2023MultiRobustBench_LPIPS'
    """
    sources, given = read_sources(results), None if ata is None else as_ata(ata)
    table, published = _common_ata(sources, given), published_ata()
    own = [_comparable(each.entry, table, _ata_of(each, table, given)) for each in sources]
    others = published_entries() if table[CLEAN] == published[CLEAN] else []
    others = [_comparable(each, table, published) for each in others]
    table, notes = _on_shared_strengths(table, own)
    attacks = _first_attacks(table, own)
    if not others:
        notes.append("The ATA is not CIFAR-10's published one, so no published model is shown.")
    elif absent := [name for name in LEADERBOARD_SET if name not in attacks]:
        notes.append(
            f"The ranks leave out {', '.join(absent)}, for want of comparable results, so they are "
            "not those of the published leaderboard."
        )
    return LeaderboardResult(
        provenance=provenance(model_hash=None, data_hash=None, settings={}, seed=0),
        notes=tuple(notes),
        entries=tuple(_within(each, table) for each in own + others),
        ata=table,
        attacks=tuple(attacks),
    )


def _common_ata(sources: list[Source], given: Table | None) -> Table:
    if given and CLEAN in given:
        return _by_full_names(given)
    tables = {each.entry.name: each.result.ata for each in sources if each.result}
    if lacking := [name for name, table in tables.items() if table is None]:
        raise InputError(
            f"The published ATA is for CIFAR-10, and does not apply to {quote(lacking[0])}. Give a "
            "whole table for its data as `ata` (--ata FILE)."
        )
    cleans, common = {(table or {})[CLEAN] for table in tables.values()}, Table()
    if len(cleans) > 1:
        raise InputError("The results were scored against different ATA tables. Give one as `ata`.")
    for table in tables.values():
        common |= _by_full_names(table or {})
    if cleans <= {published_ata()[CLEAN]}:
        common |= completed(None)
    return common | _by_full_names(given or {})


def _ata_of(source: Source, table: Table, given: Table | None) -> Table:
    """Gives the ATA that is known, or taken, to apply to one of the user's entries."""
    if source.result is None or CLEAN in (given or {}):
        return table
    own, ran = source.result.ata or {}, source.result.strengths
    # The files of a run also hold earlier runs' attacks, of which only LPIPS is in doubt.
    earlier = {name: row for name, row in table.items() if name not in (*ran, "LPIPSAttack")}
    return earlier | _by_full_names(own) | _by_full_names(given or {})


def _by_full_names(table: Table) -> Table:
    quick = {FULL_FORMS[name]: row for name, row in table.items() if name in FULL_FORMS}
    return {name: row for name, row in (quick | table).items() if name not in FULL_FORMS}


def _comparable(entry: Entry, table: Table, own_ata: Table) -> Entry:
    """Keeps the accuracies that `table` applies to, under the full attacks' names."""
    rows, notes = _by_full_names(entry.accuracies), list(entry.notes)
    clean = rows.pop(CLEAN)
    kept = {
        name: row
        for name, row in rows.items()
        if row.keys() & table.get(name, {}).keys() and row_of(own_ata, name) == table[name]
    }
    if not kept and not entry.is_published:
        raise InputError(
            f"{quote(entry.name)} has no attack and strength that the ATA applies to. Run the "
            "benchmark's own strengths, or give a table for these as `ata` (--ata FILE)."
        )
    if dropped := [name for name in rows if name not in kept]:
        notes.append(f"It is ranked without {', '.join(dropped)}, where the ATA does not apply.")
    if stand_ins := [name for name in kept if name not in entry.accuracies]:
        notes.append(f"The quick config's weaker attacks stand in for {', '.join(stand_ins)}.")
    changes: Any = {"accuracies": {CLEAN: clean, **kept}, "seen": _by_full_names(entry.seen)}
    return dataclasses.replace(entry, notes=tuple(notes), **changes)


def _on_shared_strengths(table: Table, own: list[Entry]) -> tuple[Table, list[str]]:
    """Cuts the table to the strengths that the user ran, lest a gentler grid rank higher."""
    cut = {}
    for name in table.keys() - {CLEAN}:
        grids = [each.accuracies[name] for each in own if name in each.accuracies]
        shared = {key: value for key, value in table[name].items() if all(key in g for g in grids)}
        if not shared:
            raise InputError(f"The results share no strength of {name}. Run them on one grid.")
        if len(shared) < len(table[name]):
            cut[name] = shared
    note = (
        f"For {', '.join(sorted(cut))}, all models are scored on only the strengths that you ran."
    )
    return table | cut, [note] if cut else []


def _within(entry: Entry, table: Table) -> Entry:
    rows = {
        name: row if name == CLEAN else {key: row[key] for key in table[name]}
        for name, row in entry.accuracies.items()
    }
    return dataclasses.replace(entry, accuracies=rows)


def _first_attacks(table: Table, own: list[Entry]) -> list[str]:
    names = [name for name in table if name != CLEAN]
    shared = [name for name in names if all(name in each.accuracies for each in own)]
    if not shared:
        raise InputError("The results share no attack that has an ATA. Run them with one config.")
    return [name for name in LEADERBOARD_SET if name in shared] or shared
