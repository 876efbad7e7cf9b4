"""The arguments of the tree's kernels."""

from typing import Any, NamedTuple

BLOCK = 16  # rows of a leaf that are stored, and measured, side by side
BLOCKS_AT_ONCE = 8  # between two chances to draw the limit in
FAN = 8  # boxes in a node, so that one vector tests them all


class Tree(NamedTuple):
    blocks: Any  # (block, feature, row), with padding at infinity
    rows: Any  # the blocks' row numbers, with padding of -1
    starts: Any  # each leaf's first block
    boxes: Any  # (node, feature, side, child), level by level from the leaves' parents up
    levels: Any  # each level's first node


class Queries(NamedTuple):
    points: Any
    order: Any  # in which they are taken
    homes: Any  # the leaf that each starts from, in that order
    horizons: Any  # infinite where the search is to find one
    k: Any
    room: Any
    keys: Any


class Scratch(NamedTuple):
    scores: Any  # of the run: the rows found so far for one query
    ids: Any
    ranked: Any
    counts: Any  # for ranking
    box_scores: Any  # for each level, of the children of the node on the current path
    waiting: Any  # and a bit for each of them that is still to be visited
