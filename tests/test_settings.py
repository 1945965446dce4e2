import random

import pytest

from sglang_chunkflow.errors import ChunkFlowError
from sglang_chunkflow.settings import Settings, read_settings
from sglang_chunkflow.units import GIB, KIB, MIB, format_size, parse_size


def read(**options):
    return read_settings({"chunkflow": True, **{f"chunkflow_{k}": v for k, v in options.items()}})


@pytest.mark.parametrize("typed", ["0.4", ".4", "40%", " 40 % ", "0,4", 0.4, "4e-1"])
def test_share(typed):
    assert read(resident=typed).resident == 0.4


@pytest.mark.parametrize(
    ("typed", "nbytes"),
    [
        ("12GiB", 12 * GIB),
        ("12 gib", 12 * GIB),
        ("12g", 12 * GIB),
        ("12Gi", 12 * GIB),
        ("12 GB", 12 * 10**9),
        ("12\N{NO-BREAK SPACE}GB\r", 12 * 10**9),
        ("1.5G", 1536 * MIB),
        ("512 MiB", 512 * MIB),
        (12 * GIB, 12 * GIB),
        (12e9, 12 * 10**9),
    ],
)
def test_size(typed, nbytes):
    assert read(memory=typed).memory == nbytes


@pytest.mark.parametrize(
    ("typed", "meant"), [("ON", True), (True, True), ("off", False), (False, False), ("Auto", None)]
)
def test_yield(typed, meant):
    assert read(**{"yield": typed}).yielding is meant


def test_defaults_and_auto_are_the_same():
    assert read() == read(resident="AUTO", memory=" auto", chunk_size=None) == Settings()


def test_off_unless_asked_for():
    assert read_settings({"model_path": "x"}) is None
    assert read_settings({"chunkflow": "false", "chunkflow_resident": 1}) is None


def test_keys_in_any_spelling():
    given = {"ChunkFlow": "yes", "--chunkflow-chunk-size": "64k"}
    assert read_settings(given) == Settings(chunk_size=64 * KIB)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"resident": "40"}, "write 40%"),
        ({"resident": "140%"}, "from 0 to 1"),
        ({"resident": -0.1}, "from 0 to 1"),
        ({"resident": "nan"}, "from 0 to 1"),
        ({"resident": True}, "such as 0.4"),
        ({"resident": ""}, "such as 0.4"),
        ({"memory": "12,5GB"}, "such as 12GiB"),
        ({"memory": "-1g"}, "such as 12GiB"),
        ({"memory": "50%"}, "such as 12GiB"),
        ({"chunk_size": "16"}, "16 bytes, and the smallest chunk is 64KiB"),
        ({"yield": "maybe"}, "on or off"),
        ({"residents": 1}, "nearest is chunkflow_resident"),
    ],
)
def test_bad_value_names_the_option_and_the_fix(options, message):
    with pytest.raises(ChunkFlowError, match=message) as error:
        read(**options)
    assert next(iter(options)).replace("_", "-") in str(error.value)


def test_tuning_without_the_switch_is_refused():
    with pytest.raises(ChunkFlowError, match="add --chunkflow"):
        read_settings({"chunkflow_memory": "12g"})


def test_printed_size_reads_back_no_smaller():
    rng = random.Random(0)
    for _ in range(2000):
        nbytes = int(2 ** rng.uniform(0, 45))
        assert nbytes <= parse_size(format_size(nbytes)) <= nbytes * 1.01
