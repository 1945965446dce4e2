import random

import pytest

from sglang_chunkflow.errors import ChunkFlowError
from sglang_chunkflow.exchange_settings import STRATEGIES, ExchangeSettings
from sglang_chunkflow.settings import Settings, read_exchange, read_settings
from sglang_chunkflow.units import GIB, KIB, MIB, format_size, parse_size


def read(**options):
    return read_settings({"chunkflow": True, **{f"chunkflow_{k}": v for k, v in options.items()}})


@pytest.mark.parametrize("typed", ["0.4", ".4", "40%", " 40 % ", "0,4", ",4", 0.4, "4e-1"])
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
        ("1,5GB", 1_500_000_000),
        ("0,125g", 128 * MIB),
        ("12e9", 12 * 10**9),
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


@pytest.mark.parametrize(
    ("typed", "meant"),
    [(4, 4), (4.0, 4), (" +4 ", 4), ("64", 64), ("off", 1), (False, 1), ("AUTO", None)],
)
def test_concurrency(typed, meant):
    assert read(concurrency=typed).concurrency == meant and read().concurrency is None


@pytest.mark.parametrize("typed", ["65", "-1", "2.5", "on", True, "many", ""])
def test_a_concurrency_that_is_no_count_is_refused(typed):
    with pytest.raises(ChunkFlowError, match="auto, or a number of requests from 1 to 64"):
        read(concurrency=typed)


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
        ({"memory": "1,500MB"}, "could mean 1500 or 1.500"),
        ({"memory": "1,000,000"}, "such as 12GiB"),
        ({"memory": "1025t"}, "up to 1024TiB"),
        ({"memory": "1e99999999"}, "such as 12GiB"),
        ({"cache_dir": "~no-such-user/x"}, "no such home folder"),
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


@pytest.mark.parametrize(
    "key", ["chunk_flow", "Chunk-Flow", "chunkflw", "chnukflow", "enable_chunkflow", "chunkflow2"]
)
@pytest.mark.parametrize("value", [True, None])
def test_misspelt_switch_is_refused(key, value):
    with pytest.raises(ChunkFlowError, match=r"There is no option .* nearest is chunkflow;"):
        read_settings({key: value})


def test_comments_and_anchors_are_no_options():
    assert read_settings({"chunkflow": True, "_chunkflow": "", "x-chunkflow": {}}) == Settings()


def test_tuning_without_the_switch_is_refused():
    with pytest.raises(ChunkFlowError, match="add --chunkflow"):
        read_settings({"chunkflow_memory": "12g"})


def test_printed_size_reads_back_no_smaller():
    rng = random.Random(0)
    for _ in range(2000):
        nbytes = int(2 ** rng.uniform(0, 45))
        assert nbytes <= parse_size(format_size(nbytes)) <= nbytes * 1.01


def exchange(strategies=STRATEGIES, **options):
    given = {f"chunkflow_{key}": value for key, value in options.items()}
    return read_exchange({"chunkflow_exchange": strategies, **given})


@pytest.mark.parametrize(
    "typed",
    [
        "v-first,topology",
        " Topology , V-First,",
        "v_first topology",
        "VFirst+topology+v first",
        ["v-first", "topology"],
        {"topology", "v-first"},
    ],
)
def test_exchange_list(typed):
    assert exchange(typed) == ExchangeSettings(("v-first", "topology"))


@pytest.mark.parametrize("typed", ["none", "OFF", "", False, [], None, "auto"])
def test_no_exchange_is_a_default(typed):
    assert exchange(typed) is None


def test_exchange_needs_no_offload_and_turns_none_on():
    assert read_settings({"chunkflow_exchange": "v-major", "chunkflow_v_major_skip": 0}) is None
    assert read(exchange="v-first") == Settings()
    assert exchange("none", v_major_skip=0.5) is None


@pytest.mark.parametrize(
    "typed",
    [
        *("0,1/2,3", "0-1 / 2-3", "0, 1; 2, 3", "0 1|2 3", "0,1 2,3", "(0,1),(2,3)", " 2", 2),
        *([[0, 1], [2, 3]], ["0-1/2-3"]),
    ],
)
def test_groups(typed):
    assert exchange(topology_groups=typed).groups_for(4) == ((0, 1), (2, 3))


@pytest.mark.parametrize(
    "typed", ["0.2..0.8", "20% - 80%", "0,2..0,8", ".2:.8", "20% to 80%", [0.2, 0.8]]
)
def test_skip_range(typed):
    assert exchange(v_major_skip=typed).skip == (0.2, 0.8)


def test_schedule_options():
    assert exchange(v_major_skip="50%").skip == exchange(v_major_skip="5e-1").skip == (0.5, 0.5)
    for typed, warmup in (("+1", 1), ("1e1", 10), ("1.0", 1.0), ("1e-1", 0.1), ("10%", 0.1)):
        assert repr(exchange(v_major_warmup=typed).warmup) == repr(warmup)
    assert exchange().is_lossy and not exchange(v_major_skip=0).is_lossy
    assert not exchange("v-first,topology").is_lossy
    assert exchange(v_major_warmup=1, v_major_refresh="Never").skip_share(10, 11) == 1
    assert exchange(v_major_warmup="100%", v_major_refresh=0).skip_share(10, 11) == 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"exchange": "v-last"}, "'v-last' is not one of v-first, topology, v-major"),
        ({"exchange": True}, "is not one of"),
        ({"exchange": "none,v-major"}, "is not one of"),
        ({"v_major_skip": 0.5, "exchange": "v-first"}, "without v-major"),
        ({"topology_groups": 2, "exchange": None}, "without topology"),
        ({"v_major_skip": "50"}, "write 50%"),
        ({"v_major_skip": "0,1"}, "write 0..1 for the range"),
        ({"v_major_skip": "-0.5"}, "from 0 to 1"),
        ({"v_major_skip": "0.."}, "from 0 to 1"),
        ({"v_major_warmup": "2.5"}, "such as 5"),
        ({"v_major_refresh": -1}, "such as 10"),
        ({"topology_groups": 0}, "at least one rank"),
        ({"topology_groups": ""}, "such as 0,1/2,3"),
        ({"topology_groups": "3-0/4"}, "such as 0,1/2,3"),
        ({"topology_groups": "0-999999999/1"}, "such as 0,1/2,3"),
        ({"topology_groups": 3}, "does not divide --ulysses-degree 4"),
        ({"topology_groups": "0,1/1,2,3"}, "from 0 to 3 once"),
        ({"topology_groups": "0,1/2"}, "from 0 to 3 once"),
    ],
)
def test_bad_exchange_value_names_the_option_and_the_fix(options, message):
    with pytest.raises(ChunkFlowError, match=message) as error:
        exchange(**options).groups_for(4)
    assert next(iter(options)).replace("_", "-") in str(error.value)
