"""What `audit` returns."""

import dataclasses
import html
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import Int

from jaxtrust.auditing import _demo_findings, _findings, _inference_findings
from jaxtrust.auditing._bracket import Bracket
from jaxtrust.auditing._findings import Finding
from jaxtrust.auditing._plan import Gap
from jaxtrust.certification import CertificationResult
from jaxtrust.core import Result, internal, plot_counts, write_atomically
from jaxtrust.dp import DPResult
from jaxtrust.privacy import AttributeResult, InversionResult, MembershipResult, PropertyResult
from jaxtrust.robustness import MultiRobustResult
from jaxtrust.verify import VerificationResult

if TYPE_CHECKING:
    from matplotlib.axes import Axes


@internal(
    "commonest_share",
    "member_places",
    "certifications",
    "other_attributes",
    "verifications",
    "mechanisms",
)
@dataclasses.dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class AuditResult(Result):
    """Everything that an audit found, and what it left out.

    Attributes:
        model: The model, in a few words.
        num_test: The number of test examples.
        num_correct: How many of them the model classifies correctly.
        commonest_share: The share of the commonest class among them.
        robustness: Proofs and attacks at several radii, on some of the test examples. None,
            as are both figures from it, if the model cannot be attacked.
        threats: Attacks on pictures by changes of light, colour and shape.
        membership: The privacy test, if training data was given.
        member_rows: The row of the training data that each of its members is.
        member_places: The same in words: a line of a table, or a picture's file.
        attributes: The test of each sensitive column of a table.
        class_share: Property inference on the commonest class, if it fitted the budget.
        inversion: The rebuilt classes of a model of pictures.
        certifications: Other models' proofs that the report shows too, by name, as the demo's does.
        other_attributes: Likewise, their tests of a sensitive column.
        verifications: Likewise, properties of the model.
        mechanisms: Likewise, tests of differential-privacy claims.
        not_checked: Each `subject` that was left out, with the `reason`.
        command: The command line that made this result, if one did.
    """

    kind = "audit"
    figure_names = (
        "clean_accuracy",
        "certified_accuracy",
        "robust_accuracy",
        "auc",
        "advantage",
        "epsilon",
        "leak_found",
    )

    model: str
    num_test: int
    num_correct: int
    commonest_share: float
    robustness: Bracket | None
    threats: MultiRobustResult | None = None
    membership: MembershipResult | None
    member_rows: Int[np.ndarray, " members"] | None = None
    member_places: tuple[str, ...] = ()
    attributes: tuple[AttributeResult, ...] = ()
    class_share: PropertyResult | None = None
    inversion: InversionResult | None = None
    certifications: dict[str, CertificationResult] = dataclasses.field(default_factory=dict)
    other_attributes: dict[str, AttributeResult] = dataclasses.field(default_factory=dict)
    verifications: dict[str, VerificationResult] = dataclasses.field(default_factory=dict)
    mechanisms: dict[str, DPResult] = dataclasses.field(default_factory=dict)
    not_checked: tuple[Gap, ...]
    command: str | None = None

    @property
    def clean_accuracy(self) -> float:
        """The share of all test examples that are classified correctly."""
        return self.num_correct / self.num_test

    @property
    def certified_accuracy(self) -> float | None:
        """The share of the attacked examples that is correct and proved stable."""
        return self.robustness.num_proved / len(self.robustness.rows) if self.robustness else None

    @property
    def robust_accuracy(self) -> float | None:
        """The share of them that is still correct under attack; None if no attack got under way."""
        bracket = self.robustness
        return bracket.num_unbroken / len(bracket.rows) if bracket and bracket.is_attacked else None

    @property
    def auc(self) -> float | None:
        """The best membership attack's AUC; None without training data."""
        return self.membership.auc if self.membership else None

    @property
    def advantage(self) -> float | None:
        """That attack's advantage; None without training data."""
        return self.membership.advantage if self.membership else None

    @property
    def epsilon(self) -> float | None:
        """That attack's empirical epsilon, an estimate from below; None without training data."""
        return self.membership.epsilon if self.membership else None

    @property
    def leak_found(self) -> bool | None:
        """Whether any membership attack beat guessing; None without training data."""
        return self.membership.leak_found if self.membership else None

    @property
    def findings(self) -> tuple[Finding, ...]:
        """Each `question` with its `level`, `verdict`, `evidence`, `meaning` and `advice`."""
        return (
            _findings.on_accuracy(self.num_correct, self.num_test, self.commonest_share),
            *([_findings.on_robustness(self.robustness)] if self.robustness else []),
            *([_findings.on_threats(self.threats)] if self.threats else []),
            *(
                [_findings.on_membership(self.membership, self.member_places)]
                if self.membership
                else []
            ),
            *map(_inference_findings.on_attribute, self.attributes),
            *([_inference_findings.on_property(self.class_share)] if self.class_share else []),
            *([_inference_findings.on_inversion(self.inversion)] if self.inversion else []),
            *(_demo_findings.on_verification(*pair) for pair in self.verifications.items()),
            *(_demo_findings.on_certification(*pair) for pair in self.certifications.items()),
            *(
                _inference_findings.on_attribute(each, name)
                for name, each in self.other_attributes.items()
            ),
            *(_demo_findings.on_mechanism(*pair) for pair in self.mechanisms.items()),
        )

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """Draws accuracy against radius, as a band between certified and attacked."""
        if self.robustness is None:
            wrong = self.num_test - self.num_correct
            return plot_counts(
                ax, [("Right", self.num_correct, "other"), ("Wrong", wrong, "chance")]
            )
        return self.robustness.plot(ax)

    def save(self, path: str | PathLike[str]) -> Path:
        """Writes the HTML report, or JSON for `jaxtrust.load_result` if `path` ends in `.json`."""
        if Path(path).suffix.lower() == ".json":
            return super().save(path)
        return write_atomically(path, self._page())

    def _page(self) -> str:
        from jaxtrust.auditing._report import render

        return render(self)

    def _repr_html_(self) -> str:
        page = html.escape(self._page())
        return f'<iframe sandbox srcdoc="{page}" width="100%" height="700" title="Audit"></iframe>'

    def _details(self) -> dict[str, object]:
        curve = self.robustness.curve() if self.robustness else []
        return {"findings": self.findings, "curve": curve, "not_checked": self.not_checked}

    def _describe(self) -> str:
        lines = []
        for finding in self.findings:
            lines += [f"{finding.question} {finding.verdict}"]
            lines += [f"  {line}" for line in finding.evidence]
        lines += [f"Not checked: {gap.subject}. {gap.reason}" for gap in self.not_checked]
        return "\n".join(lines)
