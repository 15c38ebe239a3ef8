"""Rewrite an architecture into one that computes the same with less work."""

from collections import Counter
from dataclasses import replace

from fedmoo_app.kernels.architecture import (
    Architecture,
    Conv,
    MaxPool,
    Node,
    PooledConv,
    Relu,
    Shape,
    Window,
)

_HALVING = MaxPool(Window((2, 2), (2, 2)))
# A fused block keeps one image and its filters in the cache.
_MOST_IMAGE_VALUES, _MOST_WEIGHTS, _WIDEST_KERNEL = 250_000, 2**16, 7


def fused(architecture: Architecture) -> Architecture:
    """ReLU goes after max pooling, where it has fewer values; then blocks become one layer."""
    nodes, shapes = list(architecture.nodes), architecture.shapes
    readers = Counter(source for node in nodes for source in node.sources)

    def only_feeds_next(place: int) -> bool:
        is_next = place + 1 < len(nodes) and nodes[place + 1].sources == (place + 1,)
        return is_next and readers[place + 1] == 1

    for place in filter(only_feeds_next, range(len(nodes))):
        first, second = nodes[place : place + 2]
        if first.operation == Relu() and isinstance(second.operation, MaxPool):
            nodes[place] = second._replace(sources=first.sources)
            nodes[place + 1] = second._replace(operation=first.operation)

    kept: list[Node] = []
    numbers, place = {0: 0}, 0
    while place < len(nodes):
        node, taken = nodes[place], 1
        following = [each.operation for each in nodes[place + 1 : place + 3]]
        fits = following == [_HALVING, Relu()] and all(map(only_feeds_next, (place, place + 1)))
        if fits and (block := _block(node, shapes[node.sources[0]])):
            node, taken = Node(block, node.sources, nodes[place + 2].output), 3
        kept.append(node._replace(sources=tuple(numbers[each] for each in node.sources)))
        place += taken
        numbers[place] = len(kept)
    return replace(architecture, nodes=tuple(kept))


def _block(node: Node, given: Shape) -> PooledConv | None:
    conv = node.operation
    if not isinstance(conv, Conv) or conv.bias is None:
        return None
    (kernel, _), _, (padding, _) = conv.window
    values = (given.height + 2 * padding) * (given.width + 2 * padding) * given.channels
    weights = conv.window.taps * given.channels * node.output.channels
    is_small = (
        values <= _MOST_IMAGE_VALUES and weights <= _MOST_WEIGHTS and kernel <= _WIDEST_KERNEL
    )
    is_square = conv.window == Window((kernel, kernel), (1, 1), (padding, padding))
    return PooledConv(conv.window, conv.weight, conv.bias) if is_small and is_square else None
