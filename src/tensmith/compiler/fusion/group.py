"""A set of nodes that one kernel computes, and the index arithmetic that fusion and kernels share."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from tensmith.ir.expr.formula import Read, data_indices
from tensmith.ir.expr.index import Index, reindex
from tensmith.ir.expr.scalar import Primitive
from tensmith.ir.expr.size import Operation, Size, Variable, factors, leaves, lift, substitute
from tensmith.ir.graph.node import Node
from tensmith.ir.schedule.lowering import bind_axes
from tensmith.ops.delta_rule import apply_to_pages
from tensmith.ops.movement import reshape, transpose
from tensmith.ops.overwriting import overwrite
from tensmith.ops.paged_attention import write_pages
from tensmith.ops.products import conv, matmul
from tensmith.ops.scatter import update_rows

MOST_INDEX_OPERATIONS = 24  # each reshape in a chain can multiply them, and the time to compile with them


@dataclass(eq=False)
class Group:
    """Only `root` reaches memory. The stages that are present say which template builds the kernel:

    `scores` -> `row_reduction` -> `product` -> `epilogue`. Any other member is computed where it is read.
    """

    root: Node
    scores: Node | None = None  # a matmul that feeds `row_reduction`, as in attention
    row_reduction: Sequence[Node] = ()  # last-axis reductions and the elementwise nodes around them
    product: Node | None = None  # a matmul or a convolution
    epilogue: Sequence[Node] = ()  # applied to each element of `product` as it is finished
    members: set[Node] = field(default_factory=set)
    in_place: bool = False  # `root` is an update, whose memory already holds its first operand

    @property
    def stages(self) -> list[Node]:
        return [node for node in (self.scores, *self.row_reduction, self.product, *self.epilogue) if node]

    @property
    def nodes(self) -> list[Node]:
        return sorted(self.members, key=lambda node: node.serial)

    @property
    def operands(self) -> list[Node]:
        """What it reads from memory, once for each place that names it."""
        return [operand for node in self.nodes for operand in node.inputs if operand not in self.members]


def is_update(node: Node) -> bool:
    """Whether `node` is its first operand, but for as many elements as its second has."""
    return node.op in (overwrite, update_rows, write_pages, apply_to_pages)


def is_product(node: Node) -> bool:
    """Whether a template computes `node`. Any other reduction is computed from its formula."""
    if node.op not in (matmul, conv) or node.dtype.is_half or any(0 in x.shape for x in (node, *node.inputs)):
        return False
    return node.op is matmul or all(isinstance(extent, int) for extent in node.inputs[1].shape)


def is_depthwise(node: Node) -> bool:
    if node.op is not conv or node.rank < 3:
        return False
    depth, filters = node.inputs[1].shape[-2:]
    return depth == 1 and filters == node.attributes["groups"] > 1


def is_view(node: Node) -> bool:
    """Whether each element is one of the only operand's, at an index that does not depend on data."""
    if node.formula is None or len(node.inputs) != 1:
        return False
    body = node.formula.body
    if isinstance(body, Primitive) and body.name == "cast" and node.dtype is node.inputs[0].dtype:
        body = body.arguments[0]
    return isinstance(body, Read) and not any(map(data_indices, body.index))


def read_index(node: Node, read: Read, index: Index) -> Index:
    """Where `read` looks when `node` is computed at `index`."""
    bound = bind_axes(node.definition.axes, index)
    return tuple(substitute(position, bound) for position in read.index)


def forward_index(node: Node, operand: Node, index: Index) -> Index | None:
    """The one index of `node` that uses `operand` at `index`, if `node` can be part of an epilogue."""
    if node.op is reshape:
        return reindex(index, operand.shape, node.shape)
    if node.op is transpose:
        return tuple(index[axis] for axis in node.attributes["order"])
    if node.op is not None and node.op.elementwise and node.shape == operand.shape:
        return index
    return None


def is_tangled(index: Index) -> bool:
    return sum(map(index_operations, index)) > MOST_INDEX_OPERATIONS


def index_operations(position: Size) -> int:
    """Divisions, remainders, minima and maxima of loop indices, with a repeated one counted each time."""
    return sum(
        1 + index_operations(atom.left) + index_operations(atom.right)
        for atom in factors(position)
        if isinstance(atom, Operation) and any(isinstance(leaf, Variable) for leaf in leaves(lift(atom)))
    )
