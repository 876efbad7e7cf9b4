"""The screens that the planner asks for offers."""

import itertools

from ..core.folds import common_folds
from ..devices.places import HOST
from ..engines import engine_of
from ..engines.engine import Needs
from ..engines.host.products import PRODUCTS
from .bits import offer as bits
from .boxes import offer as boxes
from .integer import offer as integer
from .offers import Supplier
from .portable import offer as portable
from .sparse import offer as sparse
from .tensor import offer as tensor
from .tree import offer as tree

SCREENS: tuple[Supplier, ...] = (portable, integer, tree, tensor, boxes, sparse, bits)


def every_kernel() -> Needs:
    """For this CPU. The exact distances come first, since the screens' trials use them."""
    forms = (engine_of(HOST).exact_needs(common_folds(), form) for form in ("dense", "sparse"))
    screens = (screen.kernels() for screen in SCREENS)
    return tuple(dict.fromkeys(itertools.chain(*forms, [PRODUCTS], *screens)))
