"""Ranks that share one host copy."""

import os
from functools import partial

import torch
from support.ranks import pool_files

from sglang_chunkflow.fetch.shard_group import gather_objects
from sglang_chunkflow.units import KIB

SIZE = 64 * KIB
gather = partial(gather_objects, group=None)


def files():
    return pool_files([os.getpid()])


def share(pool, value, replaced=None):
    """A lease on bytes of this value."""
    private = torch.full((SIZE,), value, dtype=torch.uint8)
    lease = pool.share(private, replaced)
    assert torch.equal(lease.buffer, private)
    if replaced is not None:
        pool.release(replaced)
    return lease
