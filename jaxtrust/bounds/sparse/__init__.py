"""The CPU form of the backward bounds for networks of many inputs.

The network is unrolled to single neurons, those that are always zero over the box are dropped, and
numba's vector code answers many queries at once. Nothing is compiled for a particular network.
Importing numba takes half a second, so `bounds` itself leaves this package out.
"""

from jaxtrust.bounds.sparse._batch import SparseBounder as SparseBounder
from jaxtrust.bounds.sparse._batch import compile_kernels as compile_kernels
from jaxtrust.bounds.sparse._layering import with_goals as with_goals
from jaxtrust.bounds.sparse._records import Ascent as Ascent
from jaxtrust.bounds.sparse._records import Layer as Layer
from jaxtrust.bounds.sparse._records import States as States
from jaxtrust.bounds.sparse._region import SparseBounds as SparseBounds
from jaxtrust.bounds.sparse._region import TightenFn as TightenFn
from jaxtrust.bounds.sparse._tightening import by_ascent as by_ascent
from jaxtrust.bounds.sparse._tightening import by_branching as by_branching
from jaxtrust.bounds.sparse._tightening import halve as halve
from jaxtrust.bounds.sparse._unrolling import unroll as unroll
from jaxtrust.bounds.sparse._vectors import LANES as LANES
