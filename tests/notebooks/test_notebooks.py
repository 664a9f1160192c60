"""The notebooks run, what they say holds, and what is stored is fit to read."""

import re

import nbformat
import pytest

from tests.notebooks.claims import CLAIMS
from tests.notebooks.running import NAMES, execute, read

PARTS = ("The question", "How it works", "The result", "How to read it", "A remedy")


def outputs_of(notebook):
    return [output for cell in notebook.cells for output in cell.get("outputs", ())]


def complaints(notebook):
    return [
        output
        for output in outputs_of(notebook)
        if output.output_type == "error" or output.get("name") == "stderr"
    ]


def test_every_notebook_has_its_claims():
    assert list(CLAIMS) == NAMES


@pytest.mark.parametrize("name", NAMES)
def test_a_notebook_is_stored_with_clean_outputs(name):
    notebook = read(name)
    nbformat.validate(notebook)
    counts = [cell.execution_count for cell in notebook.cells if cell.cell_type == "code"]
    assert counts == list(range(1, len(counts) + 1))
    assert complaints(notebook) == []
    assert len(nbformat.writes(notebook)) < 300_000
    prose = "\n".join(cell.source for cell in notebook.cells if cell.cell_type == "markdown")
    assert [part for part in PARTS if f"## {part}" not in prose] == []
    pictures = [each.get("data", {}).pop("image/png", None) for each in outputs_of(notebook)]
    assert sum(map(bool, pictures)) >= 2
    assert (
        re.findall(r"(?<![\w<])/[\w.-]+/[\w.-]+|\b[A-Z]:\\\\\w\w", nbformat.writes(notebook)) == []
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_a_notebook_runs_and_its_claims_hold(name, tmp_path):
    fresh = execute(name, tmp_path)
    assert [each for each in complaints(fresh) if "Warning: " in each.get("text", "")] == []
