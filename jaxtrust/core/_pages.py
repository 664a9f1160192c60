"""The templates of HTML pages, in which users' text stays text."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import jinja2


def page_templates(package: str) -> "jinja2.Environment":
    """Gives those in a package's `templates` folder. They escape, and refuse an unknown name."""
    import jinja2

    return jinja2.Environment(
        loader=jinja2.PackageLoader(package),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
