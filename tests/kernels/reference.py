"""The arithmetic of every operation, written to be read. Each device must give these bits.

Every value is a float32, rounded to nearest even, with subnormals. Each `+`, `-`, `*`, `/` and
square root rounds by itself, from left to right, and only `fma` is fused. NumPy's own sums and
transcendental functions never touch a float here, because their order and rounding are not fixed.

The promise covers finite values. Which NaN comes out of an operation is left open.
"""

import copy
import math
from dataclasses import dataclass, field

import numpy as np

from leadout.kernels import Activation, Format, Sees
from leadout.kernels import operations as ops

F32 = np.float32
ZERO = F32(0)
BLOCK = 32  # the inputs that share a scale, and the lanes of a sum along a row


# Sums


def fma(a, b, c):
    """a * b + c, rounded once.

    The product is exact in float64, but the sum is not, and rounding it to nearest twice can give
    the wrong float32. So an inexact sum is first rounded to whichever neighbor has an odd last bit
    (Boldo and Melquiond 2008), which can never be a tie for the second rounding.
    """
    product, c = np.multiply(F32(a), F32(b), dtype=np.float64), F32(c).astype(np.float64)
    total = product + c
    from_c = total - product
    error = (product - (total - from_c)) + (c - from_c)  # exact: Knuth's TwoSum
    toward_zero = total.view(np.int64) - (error * total < 0)
    return (toward_zero | (np.abs(error) > 0)).view(np.float64).astype(F32)


def dot(a, b, total=ZERO):
    """One chain of fused multiply-adds along the last axis, in rising order."""
    for i in range(a.shape[-1]):
        total = fma(a[..., i], b[..., i], total)
    return total


def blocks_of(x, size=BLOCK):
    """The last axis as [block, size], padded with zeros."""
    padding = np.zeros((*x.shape[:-1], -x.shape[-1] % size), x.dtype)
    padded = np.concatenate([x, padding], axis=-1)
    return padded.reshape(*x.shape[:-1], padded.shape[-1] // size, size)


def lane_sum(x, squared=False):
    """A sum along the last axis, which it keeps. Element i goes to lane i % 32, in rising order.
    Then the upper half of the lanes is added to the lower half, until one lane is left."""
    lanes = ZERO
    for block in np.moveaxis(blocks_of(x), -2, 0):
        lanes = fma(block, block, lanes) if squared else lanes + block
    for half in (16, 8, 4, 2, 1):
        lanes = lanes[..., :half] + lanes[..., half:]
    return lanes


def four_part_dot(a, b):
    """Term i goes to chain i % 4, and the four chains are added in pairs."""
    parts = [dot(a[..., first::4], b[..., first::4]) for first in range(4)]
    return (parts[0] + parts[1]) + (parts[2] + parts[3])


# Functions that stand in for libm


def polynomial(x, coefficients):
    """Horner's rule, from the highest power down."""
    total = coefficients[0]
    for coefficient in coefficients[1:]:
        total = fma(total, x, coefficient)
    return total


def exp(x):
    clamped = np.clip(x, -61, 88)
    twos = np.rint(clamped * 1.44269504)
    rest = fma(twos, -1.42860677e-6, fma(twos, -0.693145752, clamped))  # ln 2 in two parts
    series = polynomial(rest, [1 / math.factorial(n) for n in range(7, -1, -1)])
    return np.where(x < -60, ZERO, np.ldexp(series, twos.astype(np.int32)))


def erf(x):
    """Abramowitz and Stegun 7.1.26."""
    t = 1 / fma(np.abs(x), 0.3275911, 1)
    series = polynomial(t, [1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592])
    size = 1 - series * t * exp(-x * x)
    return np.where(x < 0, -size, size)


def softplus(x):
    u = exp(-np.abs(x))
    s = u / (2 + u)  # log(1 + u) is 2 atanh(s)
    series = polynomial(s * s, [1 / odd for odd in range(15, 0, -2)])
    return fma(2 * s, series, np.where(x > 0, x, ZERO))


def silu(x):
    return x / (1 + exp(-x))


def sigmoid(x):
    return 1 / (1 + exp(-x))


ACTIVATIONS = {
    Activation.SILU: silu,
    Activation.RELU: lambda x: np.where(x < 0, ZERO, x),
    Activation.GELU: lambda x: 0.5 * x * (1 + erf(x * 0.707106781)),
    Activation.GELU_TANH: lambda x: x / (1 + exp(-1.59576912 * fma(0.044715 * x * x, x, x))),
    Activation.TANH: lambda x: 2 / (1 + exp(-2 * x)) - 1,
    Activation.SIGMOID: sigmoid,
}


def natural_log(x):
    """Of one number, in float64."""
    twos = math.frexp(x)[1] - 1
    rest = x / 2**twos
    if rest > 1.4142135623730951:
        rest, twos = rest / 2, twos + 1
    s, series = (rest - 1) / (rest + 1), 0.0
    for odd in range(21, 0, -2):
        series = series * (s * s) + 1 / odd
    return twos * 0.6931471805599453 + 2 * s * series


def cosine_and_sine(angles):
    """In float64, and then rounded."""
    angles = angles.astype(np.float64)
    quarters = (angles * 0.6366197723675814 + 1.5 * 2**52) - 1.5 * 2**52  # the nearest integer
    rest = (angles - quarters * 1.5707963267341256) - quarters * 6.077100506506192e-11
    c = s = 1
    for n in range(12, 0, -2):
        c = 1 - c * (rest * rest) * (1 / (n * (n - 1)))
        s = 1 - s * (rest * rest) * (1 / (n * (n + 1)))
    s, quarter = s * rest, quarters.astype(np.int64) % 4
    return F32(np.choose(quarter, [c, -s, -c, s])), F32(np.choose(quarter, [s, c, -s, -c]))


def to_f16(x):
    """Unlike a plain conversion, it saturates."""
    return np.clip(x, -65504, 65504).astype(np.float16).astype(F32)


# Weights. reference_weights.py makes these from each format.


@dataclass
class FloatWeights:
    format: Format
    values: np.ndarray  # [output, input], widened exactly

    def __post_init__(self):
        self.outputs, self.inputs = self.values.shape

    def rows(self):
        return self.values

    def times(self, x, total):
        # The inputs are padded to whole blocks, which can only turn a sum of -0 into +0.
        total = dot(x[:, None], self.values, total)
        return total + ZERO if self.inputs % BLOCK else total


@dataclass
class IntegerWeights:
    """A weight is step * code + minimum. A part is a block, or half of one in three formats."""

    format: Format
    inputs: int
    codes: np.ndarray  # [output, part, input], signed
    steps: np.ndarray  # [output, part]
    minimums: np.ndarray | None = None  # [output, part]

    def __post_init__(self):
        self.outputs = len(self.codes)

    def rows(self):
        values = self.steps[..., None] * F32(self.codes)
        if self.minimums is not None:
            values += self.minimums[..., None]
        elif self.format not in (Format.Q6_K, Format.Q3_K):
            values += ZERO  # which turns -0 into +0
        return values.reshape(self.outputs, -1)[:, : self.inputs]

    def times(self, x, total):
        """Sums of integers are exact, so only the order of the parts matters."""
        codes, scales = quantize_activations(x)
        _, parts, size = self.codes.shape
        codes = codes.reshape(len(x), parts, size)
        for part in range(parts):
            scale = scales[:, part * size // BLOCK]
            products = codes[:, part] @ self.codes[:, part].T
            total = fma(products, self.steps[:, part] * scale, total)
            if self.minimums is not None:
                inputs = scale * F32(codes[:, part].sum(axis=1, keepdims=True))
                total = fma(self.minimums[:, part], inputs, total)
        return total


def quantize_activations(x):
    """Codes as [row, block, input], and scales as [row, block, 1]."""
    blocks = blocks_of(x)
    peaks = np.abs(blocks).max(axis=-1, keepdims=True)
    inverses = np.divide(127, peaks, out=np.zeros_like(peaks), where=peaks > 1e-30)
    return np.rint(np.clip(blocks * inverses, -127, 127)).astype(np.int64), peaks / 127


# Operations on rows


def linear(x, layer):
    """The bias starts the sum."""
    return layer.matrix.times(x, F32(layer.bias) if len(layer.bias) else ZERO)


def normalize(x, norm):
    width = x.shape[-1]
    if norm.centered:
        x = x - lane_sum(x) / width
    inverse = 1 / np.sqrt(lane_sum(x, squared=True) / width + F32(norm.epsilon))
    x = x * inverse * F32(norm.weight)
    return x + F32(norm.bias) if len(norm.bias) else x


def rotate(heads, positions, frequencies):
    """`heads` is [row, head, dimension]. Dimension i pairs with i + len(frequencies)."""
    pairs = len(frequencies)
    cosine, sine = cosine_and_sine(F32(positions)[:, None, None] * F32(frequencies))
    first, second, rest = np.split(heads, [pairs, 2 * pairs], axis=-1)
    turned = first * cosine - second * sine, second * cosine + first * sine
    return np.concatenate([*turned, rest], axis=-1)


def convolve_rows(x, factors, base, earlier):
    """`earlier` counts, for each row, the rows before it in its span."""
    taps, width = np.shape(base)
    factors = factors.reshape(len(x), taps, -1)
    weights = F32(base) + factors.repeat(width // factors.shape[2], axis=2)  # [row, tap, column]
    for row, count in enumerate(earlier):
        reach = np.arange(min(taps, count + 1))
        yield dot(weights[row, reach].T, x[row - reach].T)


def mix_experts(x, logits, experts):
    """For one row, as [1, width]."""
    by_rank = sorted(range(len(logits)), key=lambda expert: (-logits[expert], expert))
    chosen = sorted(by_rank[: experts.per_row])
    weights = exp(logits - logits.max())
    total = lane_sum(weights[chosen] if experts.normalized else weights)
    limit, sharpness = F32(experts.clamp)
    mixed = ZERO
    for expert in chosen:
        gate, up, down = experts.layers[expert]
        gates, ups = linear(x, gate), linear(x, up)
        if limit > 0:
            gates, ups = np.minimum(gates, limit), np.clip(ups, -limit, limit)
            inner = gates / (1 + exp(-sharpness * gates)) * (ups + 1)
        else:
            inner = ACTIVATIONS[experts.activation](gates) * ups
        scale = F32(experts.scales[expert] if experts.scales else 1)
        mixed = fma(linear(inner, down), weights[expert] / total * scale, mixed)
    return mixed


# The 8-bit cache. Every sum over dimensions or positions is of integers, and so has no order.

LARGEST_WIDE_CODE = 127 * 256  # of a query or a weight. It splits into two signed bytes


def hadamard(x):
    """Transforms the last axis in pieces, whose size is the largest power of two that divides it.
    Returns that size too, by which a second transform would multiply the original."""
    size, half = x.shape[-1] & -x.shape[-1], 1
    while half < size:
        a, b = np.split(x.reshape(-1, 2 * half), 2, axis=1)
        x, half = np.hstack([a + b, a - b]).reshape(x.shape), 2 * half
    return x, size


def quantize_heads(x, largest_code):
    """The codes of each head's transform, their one scale, and the transform's size."""
    padded = blocks_of(np.clip(x, -65504, 65504)).reshape(*x.shape[:-1], -1)
    mixed, size = hadamard(padded)
    peaks = np.abs(mixed).max(axis=-1, keepdims=True)
    inverses = np.divide(largest_code, peaks, out=np.zeros_like(peaks), where=peaks > 1e-30)
    return np.rint(mixed * inverses), peaks / largest_code, size


def to_q8(heads):
    """Each key or value as its codes, followed by its scale."""
    codes, scales, size = quantize_heads(heads, 127)
    return np.concatenate([codes, scales / size], axis=-1)


def score_q8(keys, queries):
    codes, scales, _ = quantize_heads(queries, LARGEST_WIDE_CODE)
    dots = (np.int64(keys[..., :-1]) * np.int64(codes)).sum(axis=-1)
    return F32(dots) * (keys[..., -1] * scales[..., 0])


def mix_q8(scores, peak, sinks, values, positions):
    """`scores` is [head, position], and `values` is [head, position, codes and scale].

    A weight times its value's scale becomes a code. The largest such product is estimated with a
    logarithm that is read from the scale's bits, and gets a code near 30,000.
    """
    scales, ln_2 = np.ascontiguousarray(values[..., -1]), F32(math.log(2))
    logs = fma(scales.view(np.int32), ln_2 / 2**23, -127 * ln_2)
    unit = exp((scores + logs).max(axis=1, keepdims=True) - peak) / 30000
    inverse = np.divide(1, unit, out=np.zeros_like(unit), where=unit > 0)

    weights = exp(scores - peak)
    dither = F32(positions * 0x9E3779B9 % 2**32 >> 8) / 2**24  # in [0, 1), added before flooring
    codes = np.int64(np.minimum(fma(weights * scales, inverse, dither), LARGEST_WIDE_CODE))
    sums = (codes[..., None] * np.int64(values[..., :-1])).sum(axis=1)
    total = F32(np.int64(fma(weights, 2**26, dither)).sum(axis=1, keepdims=True)) / 2**26
    return hadamard(F32(sums))[0] * (unit / (total + exp(sinks - peak)))


# Operations on a sequence


@dataclass(eq=False)
class Slot:
    """One token of a sequence or of its draft tree, with what each layer keeps for it."""

    token: int
    parent: "Slot | None"
    kept: dict = field(default_factory=dict)

    def __post_init__(self):
        self.position = self.parent.position + 1 if self.parent else 0

    def path(self):
        """Its ancestors and then itself, by position."""
        path = [self]
        while path[-1].parent:
            path.append(path[-1].parent)
        return path[::-1]


def attend(queries, slot, source, op, layout):
    """For one row, as [head, dimension]. Neighboring query heads share a key head."""
    (kind, place), heads = layout.attention(op.layer), len(queries)
    first = max(slot.position + 1 - kind.window, 0) if kind.window else 0
    seen = (slot.path() if op.sees == Sees.ANCESTORS else source)[first:]
    positions = first + np.arange(len(seen))
    cached = np.array([each.kept[place.group, place.layer] for each in seen])
    cached = cached.repeat(heads // kind.heads, axis=2)
    keys, values = cached.transpose(1, 2, 0, 3)  # [head, position, dimension]

    scores = (score_q8 if layout.is_q8 else dot)(keys, queries[:, None] * F32(op.scale))
    if len(op.bias):
        bias = F32(op.bias).reshape(heads, -1)
        reach = bias.shape[1] // 2
        scores = scores + bias[:, reach + np.clip(positions - slot.position, -reach, reach)]
    sinks = F32(op.sinks if len(op.sinks) else [-np.inf] * heads)[:, None]
    peak = np.maximum(scores.max(axis=1, keepdims=True), sinks)
    if layout.is_q8:
        return mix_q8(scores, peak, sinks, values, positions)[:, : kind.head_size]
    weights = exp(scores - peak)
    total = lane_sum(weights) + exp(sinks - peak)  # lane 0 has the first position that is seen
    return dot(values.transpose(0, 2, 1), weights[:, None]) / total + ZERO


def recur(channels, decays, step_sizes, slot, op, kind):
    """The gated delta rule, for one row. It goes on from the state of the slot's parent."""
    key_heads, value_heads, key_size = kind.key_heads, kind.value_heads, kind.key_size
    earlier = np.zeros((kind.taps, len(channels)), F32)  # [tap, channel], oldest first
    state = np.zeros((value_heads, kind.value_size, key_size), F32)
    if slot.parent:
        earlier, state = slot.parent.kept[op.layer]
    taps = np.vstack([earlier[1:], channels])
    mixed = silu(dot(taps.T, F32(op.convolution).T))
    queries, keys, values = np.split(mixed, [key_heads * key_size, 2 * key_heads * key_size])

    def for_value_heads(x, length):
        x, heads = x.reshape(key_heads, 1, key_size), np.arange(value_heads)
        x = x * (length / np.sqrt(lane_sum(x, squared=True) + 1e-6))
        return x[heads % key_heads if op.tiled else heads // (value_heads // key_heads)]

    queries, keys = for_value_heads(queries, 1 / np.sqrt(F32(key_size))), for_value_heads(keys, 1)
    decay = exp(-exp(F32(op.log_rates)) * softplus(decays + F32(op.rate_biases)))[:, None]
    recalled = four_part_dot(state, keys)
    change = (values.reshape(value_heads, -1) - recalled * decay) * sigmoid(step_sizes)[:, None]
    state = fma(change[..., None], keys, state * decay[..., None])
    slot.kept[op.layer] = taps, state
    return four_part_dot(state, queries)


# A pass


@dataclass
class Row:
    slot: Slot
    index: int  # in its span
    scored: bool
    source: list[Slot]


def evaluate(op, inputs, all_rows, layout):
    """An operation's outputs. Each is [row, width], or has those values in that order."""
    rows = [row for row in all_rows if row.scored or not (op.outputs and op.outputs[0].scored)]
    positions = [row.slot.position for row in rows]
    x = inputs[0] if inputs else None

    def heads_of(x, size):
        return x.reshape(len(x), x.shape[1] // size, size)

    match op:
        case ops.Embed():
            yield op.table.rows()[positions if op.by_position else [r.slot.token for r in rows]]
        case ops.Normalize():
            yield normalize(x, op.norm)
        case ops.NormalizeHeads():
            yield normalize(heads_of(x, len(op.norm.weight)), op.norm)
        case ops.Multiply():
            yield from (linear(x, layer) for layer in op.layers)
        case ops.Activate():
            activated = ACTIVATIONS[op.kind](x)
            yield activated * inputs[1] if len(inputs) > 1 else activated
        case ops.Add():
            yield x + inputs[1]
        case ops.Join():
            yield np.hstack(inputs)
        case ops.Columns():
            yield x[:, op.first : op.first + op.outputs[0].width]
        case ops.Select():
            yield x[[row.scored for row in all_rows]]
        case ops.Scale():
            yield x * F32(op.factor)
        case ops.ScaleRows():
            yield fma(x, inputs[1], ZERO)  # so -0 becomes +0
        case ops.ScaleByPosition():
            factors = [1 + op.growth * natural_log(1 + at // op.period) for at in positions]
            yield fma(x, F32(factors)[:, None], ZERO)
        case ops.Rotate():
            yield rotate(heads_of(x, op.head_size), positions, op.frequencies)
        case ops.ConvolveRows():
            yield [*convolve_rows(*inputs, op.base, [row.index for row in rows])]
        case ops.MixExperts():
            yield [mix_experts(a[None], b, op.experts) for a, b in zip(*inputs, strict=True)]
        case ops.Store():
            kind, place = layout.attention(op.layer)
            pairs = np.stack([heads_of(each, kind.head_size) for each in inputs], axis=1)
            for row, pair in zip(rows, pairs, strict=True):
                stored = {1: to_q8, 2: to_f16, 4: F32}[layout.element_bytes](pair)
                row.slot.kept[place.group, place.layer] = stored
        case ops.Attend():
            kind, _ = layout.attention(op.layer)
            yield [
                attend(queries, row.slot, row.source, op, layout)
                for queries, row in zip(heads_of(x, kind.head_size), rows, strict=True)
            ]
        case ops.Recur():
            kind, _ = layout.recurrent(op.layer)
            yield [recur(*own, r.slot, op, kind) for *own, r in zip(*inputs, rows, strict=True)]
        case _:
            raise NotImplementedError(f"{type(op).__name__} has no reference")


class Reference:
    """Stands in for a device, so that a Graph can record a pass for it."""

    def compile(self, computation):
        return ReferencePass(computation)


@dataclass
class ReferencePass:
    computation: ops.Computation

    def run(self, spans, *given):
        rows = [row for span in spans for row in span]
        values = dict(zip(self.computation.given, given, strict=True))
        for op in self.computation.operations:
            with np.errstate(over="ignore"):  # an exponential's argument may overflow harmlessly
                inputs = [values[value] for value in op.inputs]
                outputs = [*evaluate(op, inputs, rows, self.computation.layout)]
            for value, output in zip(op.outputs, outputs, strict=True):
                values[value] = np.asarray(output, F32).reshape(-1, value.width)
        return [values[value] for value in self.computation.results]


class ReferenceCache:
    """Stands in for a PagedCache. It has no pages, and every slot keeps its own state for ever."""

    def __init__(self):
        self.slots, self.source = [], None

    def __len__(self):
        return len(self.slots)

    def add(self, span):
        for token, parent in zip(span.tokens, span.parents, strict=True):
            self.slots.append(Slot(token, self.slots[parent] if parent >= 0 else None))
        new, source = self.slots[-len(span.tokens) :], self.source.slots if self.source else []
        return [Row(slot, i, i >= len(new) - span.scored, source) for i, slot in enumerate(new)]

    def lend(self, tokens, length):
        parent, source = self.slots[length - 1], self.slots[:length]
        return [Row(Slot(token, parent), i, True, source) for i, token in enumerate(tokens)]

    def commit(self, length, snapshots=()):
        pass

    def keep(self, length, slots=()):
        self.slots = self.slots[:length] + [self.slots[slot] for slot in slots]
        return length

    def fork(self):
        twin = copy.copy(self)
        twin.slots = [*self.slots]
        return twin
