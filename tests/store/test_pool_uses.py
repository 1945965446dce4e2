"""The log in which a rank tells the others which of the pool's files it uses."""

import os
import random
from pathlib import Path

from sglang_chunkflow.store.memfd import Label, new_descriptor
from sglang_chunkflow.store.pool_uses import Use, UsesReader, UsesWriter
from sglang_chunkflow.units import KIB

TOKENS, DIGESTS = "abcdef", "xyz"


def test_readers_that_look_often_or_seldom_see_the_same_and_the_log_stays_small():
    rng, uses = random.Random(0), {}
    with os.fdopen(new_descriptor("uses")) as log:
        writer, link = UsesWriter(log.fileno()), Path(f"/proc/self/fd/{log.fileno()}")
        readers = {every: UsesReader(link, "uses") for every in (1, 3, 50)}
        for turn in range(500):
            token, digest = rng.choice(TOKENS), rng.choice([None, *DIGESTS])
            uses[token] = digest
            writer.post({token: digest and Use(Label(token, KIB, True), 7, digest)})
            for reader in (reader for every, reader in readers.items() if turn % every == 0):
                assert reader.refresh()
                found = {label.token: d for d in DIGESTS for label, _ in reader.files_with(d)}
                assert found == {token: digest for token, digest in uses.items() if digest}
                assert {token for token in TOKENS if token in reader} == found.keys()
            assert link.stat().st_size < 2 * KIB
    assert not readers[1].refresh() and not any(token in readers[1] for token in TOKENS)
