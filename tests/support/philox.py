"""The numbers that ops should draw, worked out with NumPy from docs/random.md."""

import numpy as np
import torch

LOW = np.uint64(2**32 - 1)

# From the authors' Random123: a counter, a key, and the block that they give.
KNOWN_ANSWERS = [
    ([0] * 4, [0] * 2, [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]),
    (
        [2**32 - 1] * 4,
        [2**32 - 1] * 2,
        [0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD],
    ),
    (
        [0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344],
        [0xA4093822, 0x299F31D0],
        [0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1],
    ),
]


def operands(counter, key):
    """The key, the stream and the first position, as int64s, that stand for these."""
    key, stream, block = np.array([*key, *counter], np.uint32).view(np.int64).tolist()
    return key, stream, 4 * block


def _unsigned(value):
    return np.atleast_1d(np.asarray(value, np.int64)).astype(np.uint64)


def words(key, stream, position):
    position = np.atleast_1d(np.asarray(position, np.int64))
    key, stream, block = _unsigned(key), stream, _unsigned(position >> 2)
    x = [stream & LOW, stream >> 32, block & LOW, block >> 32]
    for step in range(10):
        first, second = x[0] * 0xD2511F53, x[2] * 0xCD9E8D57
        low, high = key + step * 0x9E3779B9 & LOW, (key >> 32) + step * 0xBB67AE85 & LOW
        x = [
            second >> 32 ^ x[1] ^ low,
            second & LOW,
            first >> 32 ^ x[3] ^ high,
            first & LOW,
        ]
    return np.choose(position & 3, x)


def uniform(key, calls, *indices, dtype=torch.float32, word=0):
    """`calls` are the ordinals that lead to the draw. The position comes last."""
    *outer, position = indices

    def digit(number):
        stream = _unsigned(0)
        for term in (*calls, number, *outer):
            stream = stream * 6364136223846793005 + _unsigned(term)
        return (words(key, stream, position) >> 8) / 2**24

    value = digit(word) + (digit(word + 1) / 2**24 if dtype is torch.float64 else 0)
    return torch.from_numpy(value).to(dtype)


def next_key(device="cpu", generator=None):
    """The key that the next call will draw. The generator is left as it is."""
    with torch.random.fork_rng():
        copy = generator and generator.clone_state()
        return torch.randint(2**62, (), device=device, generator=copy).item()


def pointwise(key, ordinal, shape, **options):
    """What the call with this ordinal in a pointwise body draws for each element."""
    positions = np.arange(np.prod(shape, dtype=int))
    return uniform(key, [ordinal], positions, **options).view(shape)
