"""`certify`: for each example of a data set, a proof or a counterexample."""

from jaxtrust.certification._branching import branch as branch
from jaxtrust.certification._certify import certify
from jaxtrust.certification._forests import check_searchable as check_searchable
from jaxtrust.certification._forests import decide_forest as decide_forest
from jaxtrust.certification._proofs import check_agreement as check_agreement
from jaxtrust.certification._proofs import prove as prove
from jaxtrust.certification._proofs import recheck_near_misses as recheck_near_misses
from jaxtrust.certification._result import CertificationResult

__all__ = ["CertificationResult", "certify"]
