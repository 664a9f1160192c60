"""The converter for estimators of the Adversarial Robustness Toolbox."""

from jaxtrust.models import Converter, is_instance, lazy

__all__ = ["CONVERTER"]

CONVERTER = Converter(
    name="ART",
    claims_object=lambda obj: is_instance(obj, "art.estimators.estimator", "BaseEstimator"),
    convert=lazy("jaxtrust_converters.art._convert", "convert"),
)
