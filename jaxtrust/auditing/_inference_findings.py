"""The verdicts on attributes, properties and inversion. A failed attack only ever earns `open`."""

from jaxtrust.auditing._findings import Finding, Level
from jaxtrust.privacy import AttributeResult, InversionResult, PropertyResult

_NOT_FOUND = "No leak was found. That is not a proof of privacy."
_AGAIN = "Test again whenever the model is retrained."


def on_attribute(result: AttributeResult, model: str = "it") -> Finding:
    """Words the test of one hidden column."""
    helps = result.beats_baseline or result.output_reveals
    level: Level = "problem" if result.leak_found else "caution" if helps else "open"
    verdict = (
        f"No. It helps to guess {result.column}, most of all for the records it was trained on."
        + " But those differ in kind from the test records, which may be why."
        * result.groups_differ
        if result.leak_found
        else f"Not entirely. Querying it helps to guess {result.column} from the rest of a record."
        if result.beats_baseline
        else f"Not entirely. Its scores and the rest of a record together betray {result.column}."
        if helps
        else _NOT_FOUND
    )
    advice = {
        "problem": "Reduce overfitting, or train without this column, and test again.",
        "caution": "Treat the model's outputs for a person as you would this column. If it need "
        "not use the column, train without it.",
    }
    return Finding(
        topic=f"attribute {result.column}",
        question=f"Does {model} keep {result.column} secret?",
        level=level,
        verdict=verdict,
        evidence=tuple(result._sentences()),
        meaning=(
            "Someone who knows the rest of a record tries to work out this column, by querying "
            "the model or by seeing its output for that record. Much can be guessed without any "
            "model, so only what the model adds counts."
        ),
        advice=advice.get(level, _AGAIN),
    )


def on_property(result: PropertyResult) -> Finding:
    """Words the test of a class's share."""
    return Finding(
        topic="property",
        question="Does it keep the make-up of its training data secret?",
        level="caution" if result.leak_found or result._is_suspected else "open",
        verdict=(
            f"No. Models that are trained this way give away the share of {result.subject}."
            if result.leak_found
            else "Unclear. An attack did well, but that may have been luck."
            if result._is_suspected
            else "Unclear. The copies that were trained for the test are unlike the model."
            if result.leak_found is None
            else _NOT_FOUND
        ),
        evidence=tuple(result._sentences()),
        meaning=(
            "Someone with similar data trains copies of the model on different mixes of it, and "
            "sees which the model resembles. That reveals nothing about one record, but a share, "
            "such as that of fraud among a bank's customers, can be a secret too."
        ),
        advice=(
            "Most models reveal this. If the share is confidential, resample the training data to "
            "a public one. `jaxtrust property` tests other shares."
            if result.leak_found
            else "Say how the model was trained, and test again."
            if not result.best.fits_model
            else f"{_AGAIN} `jaxtrust property` tests other shares, with more copies."
        ),
    )


def on_inversion(result: InversionResult) -> Finding:
    """Words the rebuilding of each class."""
    count = f"{len(result.recovered):,} of {len(result.inputs):,}"
    return Finding(
        topic="inversion",
        question="Does it keep secret what each class looks like?",
        level="caution" if result.leak_found else "open",
        verdict=(
            f"Not entirely. Pictures rebuilt from the model resemble {count} classes tried."
            if result.leak_found
            else "Unclear. The rebuilt pictures could not be judged, so look at them."
            if result.leak_found is None
            else _NOT_FOUND
        ),
        evidence=tuple(result._sentences()),
        meaning=(
            "Someone who holds the model changes a blank picture until the model is sure of a "
            "class. That shows what is typical of the class, and not any one training picture."
        ),
        advice=(
            "Look at the pictures. If a class is one person, as in face recognition, keep the "
            "model's weights and scores private."
        ),
    )
