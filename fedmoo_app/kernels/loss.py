"""Softmax cross-entropy, and the checks that go with a loss."""

from fedmoo_app.kernels.builder import (
    LANES,
    Float,
    Function,
    Int,
    Pointer,
    Variable,
    lane_sums,
    vector_spans,
)

# No cross-entropy is negative, so this result cannot be mistaken for one.
LABEL_OUT_OF_RANGE = -1.0


def return_on_bad_label(f: Function, count: Int, labels: Pointer, classes: int) -> None:
    with f.loop(count) as sample:
        label = labels.load_int(sample)
        with f.when((label < 0) | (label >= classes)):
            f.finish(f.scalar(LABEL_OUT_OF_RANGE))


def exponentials(f: Function, logits: Pointer, classes: int, out: Pointer) -> tuple[Float, Float]:
    """Write exp(logit - largest); return the largest, and the sum of what was written."""
    largest = Variable(logits[0])
    with f.loop(classes) as index:
        logit = logits[index]
        largest.set((logit > largest.get()).choose(logit, largest.get()))
    total = Variable(f.scalar(0))
    with f.loop(classes) as index:
        out[index] = (logits[index] - largest.get()).exp()
        total.add(out[index])
    return largest.get(), total.get()


def cross_entropy(
    f: Function, logits: Pointer, label: Int, classes: int, gradient: Pointer, scale: Float
) -> Float:
    """Return the loss of one sample, and write its logit gradient times `scale`."""
    largest, total = exponentials(f, logits, classes, gradient)
    factor = scale / total
    with f.loop(classes) as index:
        gradient[index] *= factor
    gradient[label] -= scale
    return total.log() + (largest - logits[label])


def nan_unless_finite(f: Function, values: Pointer, count: int) -> Float:
    """Zero if every value is finite, and otherwise NaN."""
    sums = [Variable(f.zeros()) for _ in range(4)]
    for start, size in f.tiles(count, len(sums) * LANES):
        for total, span in zip(sums, vector_spans(size), strict=False):
            total.add_product((values + start).load(*span), f.zeros())
    return lane_sums([lane_sums([total.get() for total in sums])]).lane(0)
