"""The passes on which every device must give the reference's bits.

A case is a function of a Rig. This file does without pytest, because scripts/test-gpu runs it too.
"""

from functools import partial

import numpy as np

from leadout.kernels import (
    Activation,
    Attention,
    Experts,
    Format,
    Linear,
    Norm,
    Recurrent,
    Sees,
    Shared,
)
from tests.kernels.reference import F32
from tests.kernels.rig import FACTORS, FLOATS

ANY_WIDTH = (*FLOATS, "Q8_0", "Q6_0", "Q5_0", "Q4_0")
ROWS = (1, 2, 7, 8, 9, 16, 17, 32, 33, 70)  # on both sides of the sizes that kernels are made for
# Zeros, subnormals, the edges of exp's range and of f16's, and ties between two f16 values.
EDGES = [0, 1e-45, 1e-39, 2**-25, 3 * 2**-25, 6.1e-5, 1 + 2**-11, 1 + 3 * 2**-11, 0.5, 30, 30.01]
EDGES += [60, 60.01, 61, 87.9, 88, 89, 1e4, 65504, 65519, 65520, 1e6]


def widths_for(kind):
    """Some that are shorter than a run of eight blocks or end inside one, and a long one."""
    if kind in ANY_WIDTH:
        return 5, 277, 1312
    return (256, 768, 2304) if kind.endswith(("K", "XS")) else (32, 288, 1312)


def with_edges(rig, rows, width):
    """Random rows, of which the last holds the EDGES with both signs."""
    x = 4 * rig.normal(rows, width)
    x[-1] = np.resize(F32([[edge, -F32(edge)] for edge in EDGES]), width)
    return x


# Weights


def products(rig, kind, rows):
    graph, inputs = rig.graph(), widths_for(kind)[1]
    layers = rig.linear(kind, 45, inputs, biased=True), rig.linear(kind, 7, inputs)
    recorded = graph.finish(*graph.multiply(graph.given(inputs), *layers))
    for count in rows:
        rig.run_rows(recorded, rig.normal(count, inputs))


def product_shapes(rig, kind):
    short, _, long = widths_for(kind)
    for outputs, inputs in ((1, short), (300, short), (9, long)):
        graph = rig.graph()
        layer = rig.linear(kind, outputs, inputs, biased=True)
        recorded = graph.finish(*graph.multiply(graph.given(inputs), layer))
        rig.run_rows(recorded, rig.normal(3, inputs))


def extreme_products(rig, kind):
    """The largest codes, and activations that are zero, tiny, huge or on a tie between codes."""
    graph = rig.graph()
    layers = [Linear(rig.matrix(kind, 3, 256, fill)) for fill in (0, 0x77, 0x7F, 0x80, 0xFF)]
    ties = np.resize([127, *np.arange(-15, 16) + 0.5], 256)
    sizes = F32([0, 1e-42, 3e-31, 1e-30, 1e-36, 1e30])[:, None]
    x = F32([np.ones(256), -np.ones(256), ties, *(sizes * rig.normal(len(sizes), 256))])
    rig.run_rows(graph.finish(*graph.multiply(graph.given(256), *layers)), x)


def mixed_products(rig):
    graph, kinds = rig.graph(), ("Q4_K", "Q6_K", "BF16", "Q4_K", "Q8_0", "F32", "Q4_K", "Q4_K")
    layers = [rig.linear(kind, 13 * n + 1, 512, n % 2) for n, kind in enumerate(kinds)]
    recorded = graph.finish(*graph.multiply(graph.given(512), *layers))
    for count in (1, 19):
        rig.run_rows(recorded, rig.normal(count, 512))


def embeddings(rig, kind):
    graph, cache = rig.graph(), rig.cache()
    table = rig.matrix(kind, 45, widths_for(kind)[1])
    recorded = graph.finish(graph.embed(table), graph.embed(table, by_position=True))
    rig.run(recorded, rig.chain(cache, 37))
    rig.run(recorded, rig.tree(cache, 7), rig.chain(rig.cache(), 2))


# Rows


def norms(rig, width):
    graph = rig.graph()
    x, weight, bias = graph.given(width), rig.vector(width), rig.vector(width)
    kinds = [Norm(weight, 1e-6, own, centered) for own in ((), bias) for centered in (False, True)]
    recorded = graph.finish(*(graph.normalize(x, norm) for norm in kinds))
    sizes = F32([1, 1, 0, 1e-21, 1e15])[:, None]  # the squares of the fourth row are subnormal
    rig.run_rows(recorded, (rig.normal(5, width) + 1) * sizes)


def heads(rig, size, pairs):
    """The first frequency reaches an angle of 70,000."""
    graph, cache = rig.graph(), rig.cache()
    x, frequencies = graph.given(3 * size), [1000.1, *1e4 ** -(np.arange(1, pairs) / pairs)]
    normalized = graph.normalize_heads(x, rig.norm(size))
    both = graph.rotate(graph.normalize_heads(x, rig.norm(size)), size, frequencies[::-1])
    recorded = graph.finish(normalized, graph.rotate(x, size, frequencies), graph.scored_rows(both))
    rig.run(recorded, rig.chain(cache, 70, scored=2))
    rig.run(recorded, rig.chain(rig.cache(), 3, scored=0), rig.tree(cache, 9))


def far_positions(rig):
    graph, cache = rig.graph(), rig.cache()
    x = graph.given(6)
    turned = graph.rotate(x, 6, [1, 0.01, 1e-7])
    recorded = graph.finish(turned, graph.scale_by_position(x, 7, 0.1))
    for rows in (2, 1030, 4100, 33000):
        rig.add(rig.chain(cache, rows))
        rig.run(recorded, rig.chain(cache, 9))


def activations(rig, kind):
    graph = rig.graph()
    x, times = graph.given(77), graph.given(77)
    recorded = graph.finish(graph.activate(x, kind), graph.activate(x, kind, times))
    rig.run_rows(recorded, with_edges(rig, 33, 77), rig.normal(33, 77))


def elementwise(rig):
    graph = rig.graph()
    x, y, factors = graph.given(45), graph.given(45), graph.given(1)
    joined = graph.join(x, graph.join(factors, y))
    recorded = graph.finish(
        graph.add(x, y),
        graph.add(x, x),
        graph.scale(x, -0.1),
        graph.scale(x, factors),
        graph.scale_by_position(x, 2, 0.3),
        graph.convolve_rows(x, graph.columns(y, 0, 15), rig.vector(3, 45)),
        joined,
        *(graph.columns(joined, *where) for where in ((0, 1), (3, 64), (32, 32), (40, 51))),
        graph.scored_rows(y),
    )
    given = with_edges(rig, 12, 45), with_edges(rig, 12, 45), rig.normal(12, 1)
    spans = [rig.chain(rig.cache(), *counts) for counts in ((3, 1), (2, 0), (7, 7))]
    rig.run(recorded, *spans, given=given)


def experts(rig, kinds, width, inner, count, per_row, rows=(1, 5, 37), biased=False, **options):
    shapes = [*zip(kinds, (inner, inner, width), (width, width, inner), strict=True)]
    layers = [[rig.linear(*shape, biased) for shape in shapes] for _ in range(count)]
    graph, block = rig.graph(), Experts(layers, per_row, **options)
    mixed = graph.mix_experts(graph.given(width), graph.given(count), block)
    recorded = graph.finish(graph.scored_rows(mixed))
    for each in rows:
        logits = 3 * rig.normal(each, count)
        logits[1::2] = np.rint(logits[1::2] / 4)  # ties, also between zeros of either sign
        logits[1:, -1] = 9  # nearly every row goes to the last expert
        rig.run_rows(recorded, rig.normal(each, width), logits)
    rig.run(recorded, rig.chain(rig.cache(), 2, scored=0))


# Sequences. Each of these scripts takes a pass that has been recorded.


def accept(cache, tree):
    """Keep the path to the tree's last row, which moves its slots."""
    root, path = len(cache) - len(tree.parents), [len(cache) - 1]
    while path[0] > root:
        path.insert(0, tree.parents[path[0] - root])
    assert cache.keep(root + 1, path[1:]) == root + 1


def decode(rig, recorded):
    """A prefill, a plain step, and draft trees whose slots cross a page."""
    cache = rig.cache()
    for span in ((27, 2), (1, 1)):
        cache.commit(len(cache) + span[0])
        rig.run(recorded, rig.chain(cache, *span))
    for rows in (9, 3):
        cache.commit(len(cache) + 1)
        rig.run(recorded, tree := rig.tree(cache, rows))
        accept(cache, tree)


def long_context(rig, recorded):
    """Passes that cross slots 128 and 256, some with a tree on both sides."""
    cache = rig.cache()
    for rows, scored in ((70, 0), (50, 1), (0, 0), (67, 1), (60, 5), (0, 0), (1, 1)):
        cache.commit(len(cache) + max(rows, 1))
        rig.run(recorded, span := rig.chain(cache, rows, scored) if rows else rig.tree(cache, 13))
        if not rows:
            accept(cache, span)


def many_rows(rig, recorded):
    """Wide passes. Then a tree that grows by levels, as a drafter's does, beside a second root."""
    cache = rig.cache()
    rig.run(recorded, rig.chain(cache, 33))
    rig.run(recorded, tree := rig.tree(cache, 70))
    accept(cache, tree)
    last = len(cache) - 1
    rig.run(recorded, rig.span(cache, [last, last, last, -1]))
    rig.run(recorded, rig.span(cache, [last + 3, last + 1, last + 4, last + 3]))


def batches(rig, recorded):
    """Sequences of different lengths share passes, and two of them share pages."""
    first, second, third = (rig.cache() for _ in range(3))
    first.commit(35)
    rig.run(recorded, rig.chain(first, 35, 0), rig.chain(second, 3, 1))
    fork = first.fork()
    trees = [rig.tree(cache, rows) for cache, rows in ((first, 6), (fork, 5), (second, 1))]
    rig.run(recorded, *trees, rig.chain(third, 11, 2))
    for tree in trees:
        accept(tree.cache, tree)
        tree.cache.commit(len(tree.cache) + 1)
    for order in ((third, fork, first, second), (first, second, third, fork)):
        rig.run(recorded, *(rig.chain(cache, 1) for cache in order))


def snapshots(rig, recorded):
    """Goes back to lengths that a window has left, and that a recurrent state has passed."""
    cache, wanted = rig.cache(), (1, 33, 40)
    for length in (40, 110):
        cache.commit(length, wanted)
        rig.run(recorded, rig.chain(cache, length - len(cache), 1))
    cache.commit(len(cache), wanted)
    for length in (40, 33, 1, 0):
        assert cache.keep(length) == length
        rig.run(recorded, rig.chain(cache, 2))


SCRIPTS = (decode, long_context, many_rows, batches, snapshots)


def attention(rig, script, size, heads=(2, 4), window=0, cache="f16", reach=None, sinks=False):
    """`heads` counts those of the keys and of the queries. It uses the second of two layers."""
    kind = Attention(heads[0], size, window)
    graph = rig.graph(kind, kind, cache=cache)
    graph.store(graph.given(heads[0] * size), graph.given(heads[0] * size), 1)
    bias = () if reach is None else rig.vector(heads[1] * (2 * reach + 1))
    own = (3 * rig.normal(heads[1])).tolist() if sinks else ()
    mixed = graph.attend(graph.given(heads[1] * size), 1, 2 / size**0.5, bias=bias, sinks=own)
    script(rig, graph.finish(graph.scored_rows(mixed)))


def stored_values(rig, cache):
    """A row that sees only itself gets its value back as it was stored. With the second layer's
    scale, most weights are zero."""
    graph = rig.graph(Attention(1, 45, window=1), Attention(1, 45), cache=cache)
    x, results = graph.given(45), []
    for layer in (0, 1):
        graph.store(x, x, layer)
        results.append(graph.attend(x, layer, 3))
    rig.run_rows(graph.finish(*results), with_edges(rig, 5, 45))


def largest_q8_sums(rig):
    """Every code is as large as it can be, over more slots than a sum in 32 bits could take."""
    graph = rig.graph(Attention(1, 32), cache="q8")
    x, cache = graph.given(32), rig.cache()
    graph.store(x, x, 0)
    recorded = graph.finish(graph.attend(graph.scored_rows(x), 0, 1))
    given = np.zeros((1100, 32), F32)
    given[:, 0] = -3  # whose transform is flat
    rig.run(recorded, rig.chain(cache, 1100, 2), given=[given])


def source_attention(rig, size, window=0, cache="f16"):
    """An encoder, whose tokens all see each other. Then rows that attend to it from another cache,
    and rows that take no slots, as a head's."""
    graph = rig.graph(Attention(2, size, window), cache=cache)
    queries, bias = graph.given(4 * size), rig.vector(4 * 7)
    reader = graph.finish(graph.attend(queries, 0, 0.3, Sees.SOURCE))
    graph.store(graph.given(2 * size), graph.given(2 * size), 0)
    encoder = graph.finish(graph.scored_rows(graph.attend(queries, 0, 0.3, Sees.SOURCE, bias)))
    long, short, decoders = rig.cache(), rig.cache(), [rig.cache(), rig.cache()]
    long.source, short.source = decoders[0].source, decoders[1].source = long, short
    rig.run(encoder, rig.chain(long, 131, scored=3), rig.chain(short, 9))
    rig.run(reader, rig.tree(decoders[0], 4), rig.chain(decoders[1], 2))
    lent = [long.lend([0, 0, 0], 129), short.lend([0], 5)]
    rig.run_added(reader, lent, 4, "3 rows after 129, 1 after 5")


def delta_net(rig, graph, inputs, layer, kind, tiled):
    taps, heads = rig.vector(kind.taps, inputs[0].width), kind.value_heads
    rates = (rig.normal(heads) - 2).tolist()  # slow, so that a state is remembered for long
    return graph.recur(inputs, layer, taps, rates, rig.vector(heads), tiled)


def recurrence(rig, script, kind, tiled=False):
    graph = rig.graph(kind, kind)
    channels = 2 * kind.key_heads * kind.key_size + kind.value_heads * kind.value_size
    inputs = [graph.given(width) for width in (channels, kind.value_heads, kind.value_heads)]
    script(rig, graph.finish(delta_net(rig, graph, inputs, 1, kind, tiled)))


def layers(rig, script, kind, width, tapped=False, cache="f16"):
    """Operations in the orders that models have them, which a device may fuse. With `tapped`, the
    values between them are results too, and so must survive the fusion."""
    states = Attention(2, 24), Attention(1, 40, 9), Shared(0), Recurrent(1, 2, 8, 16, 4)
    graph, between = rig.graph(*states, cache=cache), []

    def project(x, *widths):
        own = kind if x.width == width else "Q8_0"
        outputs = graph.multiply(x, *(rig.linear(own, w, x.width, w == 48) for w in widths))
        between.extend([x, *outputs])
        return outputs

    x = graph.scale(graph.embed(rig.matrix(kind, 40, width)), 9.5)
    for layer, state in enumerate(states):
        normalized = graph.normalize(x, rig.norm(width, centered=layer == 1))
        if isinstance(state, Recurrent):
            *inputs, gate = project(normalized, 48, 2, 2, 32)
            mixed = delta_net(rig, graph, inputs, layer, state, tiled=False)
            mixed = graph.activate(
                gate, Activation.SILU, graph.normalize_heads(mixed, rig.norm(16))
            )
        else:
            own = graph.layout.attention(layer)[0]
            size, keys = own.head_size, own.heads * own.head_size
            *turned, values = project(normalized, 2 * keys, keys, keys)
            if layer:
                turned = [graph.normalize_heads(each, rig.norm(size)) for each in turned]
            turned = [graph.rotate(each, size, [1, 0.3, 0.01]) for each in turned]
            between.extend(turned)
            if isinstance(state, Attention):
                graph.store(turned[1], values, layer)
            mixed = graph.attend(turned[0], layer, 0.2)
        x = graph.add(x, *project(mixed, width))
        between.append(x)
        if layer % 2 == 0:
            gate, up = project(graph.normalize(x, rig.norm(width)), 70, 70)
            (down,) = project(graph.activate(gate, Activation.GELU_TANH, up), width)
            x = graph.add(graph.normalize(down, rig.norm(width)) if layer else down, x)
    (logits,) = project(graph.normalize(graph.scored_rows(x), rig.norm(width)), 40)
    script(rig, graph.finish(logits, *(between if tapped else ())))


def any_order(rig, seed):
    """Operations in orders that no model has yet, with values that are read twice or never. A
    fusion that assumes too much about its neighbors goes wrong here."""
    random, graph = np.random.default_rng(seed), rig.graph()
    width, kinds = (45, 64, 288)[seed % 3], ("Q8_0", "Q8_0", "BF16")
    values = [graph.given(width), graph.given(width)]

    def recent():
        return values[-min(random.geometric(0.6), len(values))]

    def product(count):
        layers = (rig.linear(random.choice(kinds), width, width) for _ in range(count))
        return graph.multiply(recent(), *layers)

    steps = [
        partial(product, 1),
        partial(product, 1),
        partial(product, 2),
        lambda: [graph.add(recent(), recent())],
        lambda: [graph.add(recent(), recent())],
        lambda: [graph.scale(recent(), -0.7)],
        lambda: [graph.normalize(recent(), rig.norm(width, centered=random.random() < 0.3))],
        lambda: [graph.activate(recent(), Activation.TANH)],
        lambda: [graph.activate(recent(), Activation.SIGMOID, recent())],
        lambda: [graph.normalize_heads(recent(), rig.norm(width))],
        lambda: [graph.rotate(recent(), width, [1, 0.1])],
    ]
    for _ in range(24):
        values += random.choice(steps)()
    results = [values[-1], *random.choice(values, 4)]
    recorded = graph.finish(*map(graph.scored_rows, results[:3]), *results[3:])
    for rows, scored in ((3, 3), (3, 3), (11, 2)):
        rig.run(recorded, rig.chain(rig.cache(), rows, scored))


def cache_pages(rig, held="f16"):
    """Its results are the bytes that a prefix store would write. The reference has no pages, so
    this case compares a device with the CPU."""

    def script(rig, recorded):
        cache = rig.cache()
        cache.commit(37, [37])
        rig.run(recorded, rig.chain(cache, 37, 1))
        cache.commit(37, [37])
        for index, data in enumerate([*cache.page(0), *cache.page(1), *cache.snapshot(37)]):
            rig.results.append((f"page {index}", data.copy().view(F32)[None]))

    layers(rig, script, "Q8_0", 77, cache=held)


def _cases():
    for kind in (each.name for each in Format):
        yield f"products-{kind}", partial(products, kind=kind, rows=(1, 5))
        yield f"products-{kind}-rows", partial(products, kind=kind, rows=ROWS)
        yield f"products-{kind}-shapes", partial(product_shapes, kind=kind)
        yield f"products-{kind}-extreme", partial(extreme_products, kind=kind)
        yield f"embeddings-{kind}", partial(embeddings, kind=kind)
    yield "products-mixed", mixed_products
    for width in (1, 45, 256, 4100):
        yield f"norms-{width}", partial(norms, width=width)
    for size, pairs in ((2, 1), (13, 5), (64, 32), (80, 10), (512, 256)):
        yield f"heads-{size}", partial(heads, size=size, pairs=pairs)
    yield "far_positions", far_positions
    for kind in Activation:
        yield f"activations-{kind.name}", partial(activations, kind=kind)
    yield "elementwise", elementwise

    for name, (kinds, *shape, options) in {
        "plain": (["Q4_K", "Q4_K", "Q6_K"], 256, 256, 5, 2, {"rows": (1, 19)}),
        "odd": (["Q4_0"] * 3, 45, 19, 7, 3, {"scales": range(1, 8), "normalized": False}),
        "floats": (["BF16", "F32", "F16"], 37, 21, 3, 1, {"activation": Activation.GELU_TANH}),
        "mixed": (["Q8_0", "BF16", "Q5_0"], 33, 40, 2, 2, {"activation": Activation.RELU}),
        "clamped": (["MXFP4"] * 3, 96, 64, 6, 4, {"clamp": (0.7, 1.702), "biased": True}),
        "many": (["Q8_0"] * 3, 32, 32, 260, 8, {"normalized": False, "rows": (1, 70)}),
        "most": (["Q8_0"] * 3, 32, 32, 40, 35, {"rows": (3,)}),
    }.items():
        yield f"experts-{name}", lambda rig, a=(kinds, *shape), b=options: experts(rig, *a, **b)
    for kind in sorted({*FACTORS, *ANY_WIDTH}):
        shape = {"width": 256, "inner": 256, "count": 3, "per_row": 2, "rows": (2,)}
        yield f"experts-{kind}", partial(experts, kinds=[kind] * 3, **shape)

    for script in SCRIPTS:
        for name, options in {
            "plain": {"size": 32},
            "window": {"size": 13, "heads": (1, 3), "window": 21, "sinks": True},
            "bias": {"size": 40, "heads": (2, 2), "cache": "f32", "reach": 5},
            "q8": {"size": 64, "cache": "q8"},
            "q8-window": {"size": 13, "heads": (1, 3), "window": 21, "sinks": True, "cache": "q8"},
            "q8-bias": {"size": 70, "heads": (2, 2), "cache": "q8", "reach": 5},
        }.items():
            yield (
                f"attention-{name}-{script.__name__}",
                partial(attention, script=script, **options),
            )
        odd = partial(recurrence, script=script, kind=Recurrent(2, 4, 7, 37, 4))
        yield f"recurrence-{script.__name__}", odd
    for size, own in {1: (3, 3), 64: (1, 9), 96: (2, 14), 128: (2, 8), 257: (1, 2)}.items():
        yield f"attention-{size}", partial(attention, script=decode, size=size, heads=own)
        options = {"size": size, "heads": own, "cache": "q8"}
        yield f"attention-q8-{size}", partial(attention, script=decode, **options)
    for window in (3, 32, 129):
        options = {"size": 8, "window": window, "reach": 2, "sinks": True}
        yield f"attention-window-{window}", partial(attention, script=long_context, **options)
    yield "attention-33-heads", partial(attention, script=decode, size=8, heads=(1, 33))
    for cache in ("q8", "f16", "f32"):
        options = {"size": 512, "heads": (1, 2), "cache": cache}
        yield f"attention-512-{cache}", partial(attention, script=decode, **options)
        yield f"stored_values-{cache}", partial(stored_values, cache=cache)
    yield "source", partial(source_attention, size=20)
    yield "source-window", partial(source_attention, size=33, window=8, cache="f32")
    yield "source-q8", partial(source_attention, size=33, window=8, cache="q8")
    yield "largest_q8_sums", largest_q8_sums
    for name, kind in {
        "one-tap": Recurrent(1, 1, 1, 1, 1),
        "eight-taps": Recurrent(2, 6, 33, 8, 8),
        "128": Recurrent(1, 2, 128, 128, 4),
        "wide": Recurrent(1, 1, 258, 3, 2),
        "35-heads": Recurrent(5, 35, 4, 2, 3),
    }.items():
        yield f"recurrence-{name}", partial(recurrence, script=decode, kind=kind, tiled=True)

    yield "layers-Q4_K", partial(layers, script=decode, kind="Q4_K", width=256)
    yield "layers-Q4_0-batches", partial(layers, script=batches, kind="Q4_0", width=45)
    yield "layers-Q8_0-tapped", partial(layers, script=decode, kind="Q8_0", width=77, tapped=True)
    yield "layers-q8", partial(layers, script=decode, kind="Q8_0", width=77, cache="q8")
    yield "layers-BF16", partial(layers, script=decode, kind="BF16", width=45)
    for seed in range(12):
        yield f"any_order-{seed}", partial(any_order, seed=seed)


CASES = dict(_cases())
