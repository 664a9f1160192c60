"""The audit as one self-contained HTML page. Text is always escaped, and nothing is fetched."""

import base64
import io
import json
import re
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
from markupsafe import Markup, escape
from matplotlib.figure import Figure
from PIL import Image

from jaxtrust.auditing._bracket import Bracket, Exhibit
from jaxtrust.core import page_templates
from jaxtrust.core.data import image_layout

if TYPE_CHECKING:
    from jaxtrust.auditing._result import AuditResult

_MOST_FEATURES = 8


def render(result: "AuditResult") -> str:
    """Gives the page."""
    environment = page_templates("jaxtrust.auditing")
    environment.filters["percent"] = lambda share: f"{share:.0%}"
    environment.filters["plain"] = lambda item: (
        item if isinstance(item, str) else json.dumps(item, ensure_ascii=False)
    )
    environment.filters["coded"] = _with_code
    attributes = *result.attributes, *result.other_attributes.values()
    plotters: dict[str, Any] = {"robustness": result.robustness, "privacy": result.membership}
    plotters |= {f"mechanism {name}": each for name, each in result.mechanisms.items()}
    plotters |= {f"attribute {each.column}": each for each in attributes}
    plotters |= {"property": result.class_share, "inversion": result.inversion}
    plotters |= {f"certification {name}": each for name, each in result.certifications.items()}
    plotters |= {"threats": result.threats}
    charts = {topic: _chart(each.plot) for topic, each in plotters.items() if each}
    bracket, membership = result.robustness, result.membership
    if membership and membership.leak_found:
        charts["risk"] = _chart(membership.plot_risk_scores)
    return environment.get_template("report.html").render(
        result=result,
        charts=charts,
        privacy_tables=membership._tables() if membership else [],
        exhibits=[_show(exhibit, bracket) for exhibit in bracket.exhibits] if bracket else [],
    )


def _with_code(text: str) -> Markup:
    """Escapes `text`, and sets what stands between backticks as code."""
    return Markup(re.sub(r"`([^`]+)`", r"<code>\1</code>", str(escape(text))))


def _chart(plot_fn: Callable[[Any], Any]) -> str:
    figure, buffer = Figure(figsize=(5.4, 4.2), layout="constrained"), io.BytesIO()
    plot_fn(figure.add_subplot())
    figure.savefig(
        buffer, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type"))
    )
    return _data_address("image/svg+xml", buffer)


def _show(exhibit: Exhibit, bracket: Bracket) -> dict[str, Any]:
    before, after = exhibit.original, exhibit.adversarial
    if image_layout(before.shape) is None:
        change = np.nan_to_num(np.abs(after - before)).ravel()
        if bracket.ball.scales:
            change = (change / [scale or 1 for scale in bracket.ball.scales]).round(9)
        moved = np.argsort(-change, kind="stable")[: np.count_nonzero(change)]
        names = bracket.feature_names or [f"value {index}" for index in range(before.size)]
        rows = [
            (names[i], *_cells(bracket, i, before.flat[i], after.flat[i]))
            for i in moved[:_MOST_FEATURES]
        ]
        return {"of": exhibit, "features": rows, "num_changed": len(moved), "pictures": []}
    low, high = bracket.ball.clip or (
        min(before.min(), after.min()),
        max(before.max(), after.max()),
    )
    reach = float(np.abs(after - before).max())
    pictures = [
        _picture(before, low, high),
        _picture(after - before, -reach, reach),
        _picture(after, low, high),
    ]
    return {"of": exhibit, "pictures": pictures}


def _cells(bracket: Bracket, at: int, before: float, after: float) -> tuple[str, ...]:
    schema = bracket.ball.schema
    if schema and schema.columns[at].coded:
        return tuple(str(schema.columns[at].shown(each)) for each in (before, after))
    return _told_apart(before, after)


def _told_apart(before: float, after: float) -> tuple[str, str]:
    """Words two numbers with enough digits to show their difference."""
    lost = np.log10(max(abs(before), abs(after)) / abs(after - before))
    digits = int(np.clip(lost + 4, 6, 17))
    return f"{before:.{digits}g}", f"{after:.{digits}g}"


def _picture(values: np.ndarray, low: float, high: float) -> str:
    pixels = np.moveaxis(values, 0, -1) if image_layout(values.shape) == "chw" else values
    pixels = np.atleast_3d(pixels)
    pixels = pixels[..., :3] if pixels.shape[-1] >= 3 else pixels[..., 0]
    buffer = io.BytesIO()
    brightness = np.round(255 * (pixels - low) / (high - low or 1)).clip(0, 255)
    Image.fromarray(brightness.astype(np.uint8)).save(buffer, "PNG")
    return _data_address("image/png", buffer)


def _data_address(media_type: str, buffer: io.BytesIO) -> str:
    return f"data:{media_type};base64,{base64.b64encode(buffer.getvalue()).decode()}"
