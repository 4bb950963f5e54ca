"""The 16 largest integer keys of a row, by sorting networks that run inside one thread.

A *chunk* is a tuple of 16 tensors with one element a thread, so each is a register and a comparator is two
instructions, with no shuffle and no shared memory. Only values are sorted. The callers find the ids afterwards, by
comparing each key with the sixteenth largest, which costs a third of sorting (key, id) pairs.
"""

# Triton builds tuples by concatenation, which mypy takes for a change of type.
# mypy: disable-error-code="assignment"

import triton
import triton.language as tl

CHUNK = tl.constexpr(16)


def _odd_even_merge_sort(size: int) -> list[dict[int, int]]:
    """Batcher's network: for each layer, every compared position's partner."""
    layers = []
    for run in (1 << power for power in range(size.bit_length() - 1)):
        for distance in (run >> power for power in range(run.bit_length())):
            pairs = [
                (low, low + distance)
                for low in range(distance % run, size - distance)
                if (low - distance % run) // distance % 2 == 0 and low // (2 * run) == (low + distance) // (2 * run)
            ]
            layers.append(dict(pairs) | {high: low for low, high in pairs})
    return layers


_SORT = tl.constexpr(tuple(tuple(layer.get(i, i) for i in range(16)) for layer in _odd_even_merge_sort(16)))
_BITONIC_MERGE = tl.constexpr(tuple(tuple(i ^ distance for i in range(16)) for distance in (8, 4, 2, 1)))


@triton.jit
def _run_network(keys, NETWORK: tl.constexpr, LAYERS: tl.constexpr):
    for layer in tl.static_range(LAYERS):
        ordered = ()
        for i in tl.static_range(CHUNK):
            if i < NETWORK[layer][i]:
                ordered += (tl.maximum(keys[i], keys[NETWORK[layer][i]]),)
            else:
                ordered += (tl.minimum(keys[i], keys[NETWORK[layer][i]]),)
        keys = ordered
    return keys


@triton.jit
def merge_chunks(first, second):
    """The 16 largest keys of two descending chunks, descending."""
    largest = ()
    for i in tl.static_range(CHUNK):
        largest += (tl.maximum(first[i], second[CHUNK - 1 - i]),)
    return _run_network(largest, _BITONIC_MERGE, 4)


@triton.jit
def _split_each(values):
    evens, odds = (), ()
    for i in tl.static_range(len(values)):
        even, odd = tl.split(tl.reshape(values[i], (values[i].shape[0] // 2, 2)))
        evens += (even,)
        odds += (odd,)
    return evens, odds


@triton.jit
def top_chunk(keys):
    """The 16 largest of each row of `keys[threads, 16 × 2ⁿ]`, as a descending chunk.

    All of a row's chunks pass through one network side by side: Triton's compile time grows with the square of
    the number of operations, and a network for each chunk took it to minutes.
    """
    THREADS: tl.constexpr = keys.shape[0]
    values = (tl.reshape(keys, (keys.numel,)),)
    for _ in tl.static_range(4):
        evens, odds = _split_each(values)
        values = evens + odds
    values = _run_network(values, _SORT, 10)
    for _ in tl.static_range(3):
        if values[0].shape[0] > THREADS:
            evens, odds = _split_each(values)
            values = merge_chunks(evens, odds)
    return values


@triton.jit
def merge_lanes(best, lane_bits):
    """Merge the descending chunks of each `2 ** lane_bits` neighbouring threads; all of them get the result."""
    thread = tl.arange(0, best[0].shape[0])
    for bit in range(lane_bits):
        theirs = ()
        for i in tl.static_range(CHUNK):
            theirs += (tl.gather(best[i], thread ^ (1 << bit), 0),)
        best = merge_chunks(best, theirs)
    return best


@triton.jit
def stack_chunk(values):
    """A chunk as one `[threads, 16]` tensor."""
    for level in tl.static_range(4):
        joined = ()
        for i in tl.static_range(8 >> level):
            joined += (tl.join(values[i], values[i + (8 >> level)]),)
        values = joined
    return tl.reshape(values[0], (values[0].shape[0], CHUNK))
