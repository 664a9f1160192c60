"""The one form that every engine runs on, and the ways into it."""

from jaxtrust.models._builder import GraphBuilder as GraphBuilder
from jaxtrust.models._builder import Value as Value
from jaxtrust.models._classifier import Classifier as Classifier
from jaxtrust.models._classifier import as_class_scores as as_class_scores
from jaxtrust.models._converters import Converter as Converter
from jaxtrust.models._converters import as_classifier as as_classifier
from jaxtrust.models._converters import as_network as as_network
from jaxtrust.models._converters import convert, load
from jaxtrust.models._graph import Graph as Graph
from jaxtrust.models._graph import Node as Node
from jaxtrust.models._graph import ancestors as ancestors
from jaxtrust.models._network import Network
from jaxtrust.models._ops import OPS as OPS
from jaxtrust.models._windows import windows as windows

__all__ = ["Network", "convert", "load"]
