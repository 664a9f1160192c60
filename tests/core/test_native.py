import subprocess
import sys

import pytest

KERNEL = """
from pathlib import Path
from jaxtrust.core.native import entry_maker

@entry_maker([Path(__file__)])
def triple(x):
    return 3 * x

print(triple(14), len(triple.stats.cache_hits))
"""


@pytest.mark.slow
def test_a_damaged_cache_is_rebuilt(tmp_path, monkeypatch):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path / "cache"))
    (tmp_path / "kernel.py").write_text(KERNEL)

    def run():
        return subprocess.check_output([sys.executable, tmp_path / "kernel.py"]).split()

    assert run() == [b"42", b"0"]
    damages = {"nbi": lambda old: old[:40], "nbc": lambda old: old[:900] + b"\1" * 64 + old[964:]}
    for ending, damage_fn in damages.items():
        (path,) = tmp_path.rglob(f"*.{ending}")
        path.write_bytes(damage_fn(path.read_bytes()))
        assert run() == [b"42", b"0"]
    assert run() == [b"42", b"1"]
