"""The masks of real models, at any size."""

import math
import random

import torch

import pymask as pm


def left_padding(batch, length):
    return pm.padding((torch.arange(length) >= torch.arange(batch)[:, None] * 97 % length + 11).long())


def boundaries(length, seed=0):
    """Of documents of 64 to 960 tokens."""
    rng, ends = random.Random(seed), [0]
    while ends[-1] < length:
        ends.append(min(ends[-1] + rng.randint(64, 960), length))
    return torch.tensor(ends)


def document_ids(batch, length):
    places = torch.arange(length)
    return torch.stack(
        [torch.bucketize(places, boundaries(length, seed), right=True) for seed in range(batch)]
    )


def images(batch, length):
    """Every second document is an image, and the rest is text."""
    ids = document_ids(batch, length)
    return pm.causal() | pm.groups(ids.where(ids % 2 == 0, -1))


def neighbourhood(batch, length):
    """A square grid. At an odd length, a few tokens lie off it."""
    side = math.isqrt(length)
    return pm.neighborhood((side, side), 7)


def per_head(batch, length):
    return pm.per_head([pm.causal(), pm.sliding_window(256, sinks=4)]) & left_padding(batch, length)


# name: the mask for a batch and a length, and the instructions for each store at 128 MiB and at 8 MiB
MASKS = {
    "padded causal": (lambda b, n: pm.causal() & left_padding(b, n), 45, 90),
    "padded window": (lambda b, n: pm.sliding_window(1024) & left_padding(b, n), 45, 90),
    "documents by ids": (lambda b, n: pm.causal() & pm.documents(document_ids(b, n)), 60, 150),
    "documents by cu_seqlens": (lambda b, n: pm.causal() & pm.documents(cu_seqlens=boundaries(n)), 60, 150),
    "sinks": (lambda b, n: pm.sliding_window(1024, sinks=4) & left_padding(b, n), 75, 200),
    "chunks": (lambda b, n: pm.causal() & pm.chunked(500) & left_padding(b, n), 75, 200),
    "image groups": (images, 75, 200),
    "2-D neighbourhood": (neighbourhood, 75, 200),
    "per_head": (per_head, 75, 200),
}
