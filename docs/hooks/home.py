"""Makes the README the site's first page."""

import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

_OUTSIDE = re.compile(r"\[([^\]]+)\]\((?!docs/|#|https?:)([^)]+)\)")


def on_files(files: Files, config: MkDocsConfig) -> Files:
    """Adds the page. A link to a file that the site does not hold becomes its path."""
    text = Path(config.config_file_path).with_name("README.md").read_text(encoding="utf-8")
    text = _OUTSIDE.sub(r"\1 (`\2`)", text).replace("](docs/", "](")
    files.append(File.generated(config, "index.md", content=text))
    return files
