"""The n-gram tiers and llama.cpp's cache files, written for clarity alone.

A cache is a dict from a tuple of ids to a dict from follower to count, with followers in order of first appearance.
"""

import struct

CONTEXT = {1: (2, 66), 2: (2, 50), 3: (1, 50), 4: (1, 50)}  # key length: least total, least share in percent
DYNAMIC = {1: (4, 75), 2: (3, 66), 3: (2, 66), 4: (2, 66)}
STATIC = (2, 50)


def count(tokens, lengths=(1, 2, 3, 4)):
    cache = {}
    for i, token in enumerate(tokens):
        for length in lengths:
            if length <= i:
                followers = cache.setdefault(tuple(tokens[i - length : i]), {})
                followers[token] = followers.get(token, 0) + 1
    return cache


def merge(*caches):
    merged = {}
    for cache in caches:
        for key, followers in cache.items():
            known = merged.setdefault(key, {})
            for token, times in followers.items():
                known[token] = known.get(token, 0) + times
    return merged


def leader(followers, weight=lambda token: 1):
    return max(reversed(followers), key=lambda token: followers[token] * weight(token))


def reaches(followers, token, threshold):
    total = sum(followers.values())
    return total >= threshold[0] and 100 * followers[token] >= threshold[1] * total


def predict(tokens, context, dynamic, static):
    in_corpus = static.get(tuple(tokens[-2:]), {})
    for cache, thresholds in (context, CONTEXT), (dynamic, DYNAMIC):
        for length in (4, 3, 2, 1):
            if length <= len(tokens) and (followers := cache.get(tuple(tokens[-length:]))):
                token = leader(followers, lambda token: 100 * in_corpus.get(token, 0) or 1)
                if reaches(followers, token, thresholds[length]):
                    return token
    if in_corpus and reaches(in_corpus, leader(in_corpus), STATIC):
        return leader(in_corpus)
    return None


def draft(history, limit, dynamic, static):
    context, drafted = count(history), []
    while len(history) >= 2 and len(drafted) < limit:
        if (token := predict(history + drafted, context, dynamic, static)) is None:
            break
        drafted.append(token)
    return drafted


def pack(cache):
    return b"".join(
        struct.pack("<5i", *key, *[-1] * (4 - len(key)), len(followers))
        + b"".join(struct.pack("<2i", *pair) for pair in followers.items())
        for key, followers in cache.items()
    )


def unpack(data):
    numbers, cache = (number for (number,) in struct.iter_unpack("<i", data)), {}
    for *key, size in zip(*[numbers] * 5, strict=False):
        cache[tuple(token for token in key if token != -1)] = {next(numbers): next(numbers) for _ in range(size)}
    return cache


def write(path, cache):
    path.write_bytes(pack(cache))
    return path
