"""Where the command and the workers of a sweep keep compiled code between runs."""

import os
import warnings
from pathlib import Path


def compile_cache_variables() -> dict[str, str]:
    """Gives JAX's environment variables, or none if the user has set up its cache themselves."""
    if "JAX_COMPILATION_CACHE_DIR" in os.environ:
        return {}
    try:
        folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "jaxtrust"
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    except (OSError, RuntimeError):
        return {}
    return {
        "JAX_COMPILATION_CACHE_DIR": str(folder),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }


def ignore_compile_cache_errors() -> None:
    """Silences JAX about an entry that it cannot read or write, which only costs a compilation."""
    warnings.filterwarnings("ignore", "Error (reading|writing) persistent compilation cache")
