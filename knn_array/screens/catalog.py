"""The screens that the planner asks for offers."""

from .bits import offer as bits
from .boxes import offer as boxes
from .integer import offer as integer
from .offers import Supplier
from .portable import offer as portable
from .sparse import offer as sparse
from .tensor import offer as tensor
from .tree import offer as tree

SCREENS: tuple[Supplier, ...] = (portable, integer, tree, tensor, boxes, sparse, bits)
