"""Regression trees as flat arrays: converted from LightGBM once, and evaluated without it."""

from collections.abc import Sequence
from typing import Annotated, Any

import numpy as np

from cuvee.arrays import Floats, Ints
from cuvee.blend.base import FittedBlender, to_input_matrix
from cuvee.compute.kernel import kernel
from cuvee.compute.threads import over, spans
from cuvee.stored import Shape

_BLOCK_ROWS = 64
"""Rows that traverse a tree together."""

_TASK_COST = 1 << 28
"""Rows times nodes in one task."""


@kernel
def _sum_trees(
    start: int,
    stop: int,
    values: Floats,
    tree_offsets: Ints,
    feature: Ints,
    threshold: Floats,
    children: Ints,
    value: Floats,
    out: Floats,
) -> None:
    # Each split is evaluated for a whole block, and advances the rows that are at its node. With
    # SIMD instructions, that is several times faster than following each row's own path.
    columns = np.zeros((values.shape[1], _BLOCK_ROWS), np.float32)
    current_node, total = np.empty(_BLOCK_ROWS, np.int32), np.empty(_BLOCK_ROWS, np.float32)
    for first_row in range(start, stop, _BLOCK_ROWS):
        row_count = min(_BLOCK_ROWS, stop - first_row)
        for row in range(row_count):
            total[row] = 0
            for column in range(values.shape[1]):
                columns[column, row] = values[first_row + row, column]
        for tree in range(len(tree_offsets) - 1):
            root = tree_offsets[tree]
            for row in range(_BLOCK_ROWS):
                current_node[row] = root
            for node in range(root, (root + tree_offsets[tree + 1]) // 2):
                left, right = children[node, 0], children[node, 1]
                split_column = np.uint32(feature[node])
                split_threshold = threshold[node]
                node_index = np.int32(node)
                for row in range(_BLOCK_ROWS):
                    child = right if columns[split_column, row] > split_threshold else left
                    # Children come after parents. A conditional store would be far slower.
                    current_node[row] = max(
                        current_node[row], child if current_node[row] == node_index else np.int32(0)
                    )
            for row in range(row_count):
                total[row] += value[np.uint32(current_node[row])]
        for row in range(row_count):
            out[first_row + row] = total[row]


class Forest(FittedBlender, tag="forest"):
    """A sum of trees. Each stores its split nodes, parents first, and then its leaves."""

    inputs: int
    tree_offsets: Annotated[Ints, Shape("trees+1", splits="nodes")]
    feature: Annotated[Ints, Shape("nodes", below="inputs")]
    threshold: Annotated[Floats, Shape("nodes")]
    children: Annotated[Ints, Shape("nodes", 2, below="nodes")]
    value: Annotated[Floats, Shape("nodes")]

    def check_invariants(self) -> None:
        if (np.diff(self.tree_offsets) < 1).any():
            raise ValueError("Forest.tree_offsets has a tree without nodes")

    @classmethod
    def from_booster(cls, booster: Any, first_tree: int = 0) -> Forest:
        """Convert a LightGBM booster's trees from `first_tree` on. Inputs must be finite."""
        text = booster.model_to_string(start_iteration=first_tree, num_iteration=-1)
        trees = text.partition("end of trees")[0].split("\nTree=")[1:]
        return cls.concatenate([_parse_tree(tree, booster.num_feature()) for tree in trees])

    @classmethod
    def concatenate(cls, forests: Sequence[Forest]) -> Forest:
        """Return one forest that predicts the sum of `forests`."""
        node_offsets = np.cumsum([0, *(len(forest.value) for forest in forests)], dtype=np.int32)
        shifted = list(zip(forests, node_offsets, strict=False))
        roots = [forest.tree_offsets[:-1] + offset for forest, offset in shifted]
        return cls(
            forests[0].inputs,
            np.concatenate([*roots, node_offsets[-1:]]),
            np.concatenate([forest.feature for forest in forests]),
            np.concatenate([forest.threshold for forest in forests]),
            np.concatenate([forest.children + offset for forest, offset in shifted]),
            np.concatenate([forest.value for forest in forests]),
        )

    def predict(self, values: Floats) -> Floats:
        values, out = to_input_matrix(values, self.inputs), np.empty(len(values), np.float32)
        chunk_size = _BLOCK_ROWS * (1 + min(256, _TASK_COST // (_BLOCK_ROWS * len(self.value) + 1)))
        nodes = (self.tree_offsets, self.feature, self.threshold, self.children, self.value)
        over(spans(len(values), chunk_size), _sum_trees, values, *nodes, out)
        return out


def _parse_tree(text: str, input_count: int) -> Forest:
    """Parse a tree of LightGBM's text format, where splits count from 0 and leaves from -1 down."""
    fields = dict(line.split("=", 1) for line in text.splitlines() if "=" in line)
    leaves = np.array(fields["leaf_value"].split(), np.float32)
    split_count, node_count = len(leaves) - 1, 2 * len(leaves) - 1
    links = np.array([fields["left_child"].split(), fields["right_child"].split()], np.int32).T
    children = np.zeros((node_count, 2), np.int32)
    children[:split_count] = np.where(links < 0, split_count + ~links, links)

    feature = np.zeros(node_count, np.int32)
    threshold, value = np.zeros((2, node_count), np.float32)
    feature[:split_count], value[split_count:] = fields["split_feature"].split(), leaves
    # Round thresholds down, so that every float32 falls on the same side as before.
    exact = np.array(fields["threshold"].split(), np.float64)
    rounded = exact.astype(np.float32)
    threshold[:split_count] = np.where(
        rounded > exact, np.nextafter(rounded, np.float32(-np.inf)), rounded
    )
    return Forest(
        input_count, np.array([0, node_count], np.int32), feature, threshold, children, value
    )
