"""Writes a page of mkdocstrings directives for each package of the public API.

The names come from the snapshot that a test holds equal to the code, so nothing is imported.
"""

import json
import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

_ROOT = Path(__file__).parents[2]
_SURFACE = json.loads((_ROOT / "tests/compatibility/surface.json").read_text())
_NAMES = [name for name in _SURFACE if re.fullmatch(r"[\w.]+", name)]
_PACKAGES = sorted({"jaxtrust", "jaxtrust.art", *(n for n in _NAMES if _SURFACE[n] == "module")})
_OTHERS = "Other classes"
_PAGES = {name: f"api/{name}.md" for name in _PACKAGES} | {_OTHERS: "api/classes.md"}


def on_config(config: MkDocsConfig) -> None:
    """Lists the pages under the last entry of the navigation."""
    (section,) = config.nav[-1].values()
    section += [{title: path} for title, path in _PAGES.items()]


def on_files(files: Files, config: MkDocsConfig) -> Files:
    """Adds the pages."""
    for title, path in _PAGES.items():
        content = _other_classes() if title == _OTHERS else _package(title)
        files.append(File.generated(config, path, content=content))
    return files


def on_page_markdown(markdown: str, *, page: Page, **_: object) -> str:
    """Links to them from the reference's first page."""
    links = "\n".join(f"- [{title}]({path})" for title, path in _PAGES.items())
    return markdown.replace("<!-- packages -->", links)


def _package(name: str) -> str:
    paths = [f"{name}.{each}" for each in _children(name)]
    entries = [_entry(path, path) for path in paths if path not in _PACKAGES]
    return "\n".join([_directive(name, members=False, heading_level=1), *entries])


def _other_classes() -> str:
    """The snapshot gives a bare name to a class that users get but do not import."""
    names = sorted({name.partition(".")[0] for name in _NAMES} - {"jaxtrust"})
    sources = {path: path.read_text(encoding="utf-8") for path in _ROOT.glob("jaxtrust/**/*.py")}
    entries = [_entry(name, _home(name, sources), show_root_full_path=False) for name in names]
    return "\n".join([f"# {_OTHERS}\n\nCalls return these, and results hold them.\n", *entries])


def _home(name: str, sources: dict[Path, str]) -> str:
    """Of the classes with this name, gives the path of the one that has the most of its members."""
    pattern = re.compile(rf"^class {name}\b.*?(?=^\S|\Z)", re.MULTILINE | re.DOTALL)
    bodies = {
        path: pattern.findall(text)[0] for path, text in sources.items() if pattern.search(text)
    }
    best = max(bodies, key=lambda path: sum(each in bodies[path] for each in _children(name)))
    return ".".join([*best.relative_to(_ROOT).with_suffix("").parts, name])


def _children(parent: str) -> list[str]:
    return [name.rpartition(".")[2] for name in _NAMES if name.rpartition(".")[0] == parent]


def _entry(name: str, path: str, **options: object) -> str:
    members, shared = _children(name), {*_children("Result")}
    if name != "Result" and shared <= {*members}:
        members = [each for each in members if each not in shared or each == "plot"]
    is_called = isinstance(_SURFACE.get(name), list)
    # A list of `members` would be shown in its own order, and docstrings follow the source's.
    options |= {"filters": [f"^({'|'.join(members)})$"], "inherited_members": members}
    return _directive(path, merge_init_into_class=is_called, **options)


def _directive(path: str, **options: object) -> str:
    return f"::: {path}\n    options: {json.dumps(options)}\n"
