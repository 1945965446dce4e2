"""The start of an answer: whether the request runs, how fast, and what it takes."""

from textwrap import indent

from sglang_chunkflow.tools.plan.answer import Answer
from sglang_chunkflow.tools.plan.figures import duration, gib, seconds
from sglang_chunkflow.tools.text import columns
from sglang_chunkflow.units import GIB

WAY_NAMES = {"no offload": "No offload", "stock": "Stock offload", "chunkflow": "ChunkFlow"}
_MEMORIES = {"gpu": "GPU memory", "host": "RAM"}
LIMITS = {
    "compute": "the GPU's compute",
    "launches": "the CPU, which launches the GPU's work",
    "link": "the link from host to GPU",
    "disk": "the disk, as RAM has no room for all the weights",
    "collectives": "the links between the GPUs",
    "cpu": "the CPU",
}
_TIMES = {
    "encoding": "encode_s",
    "denoising": "denoise_s",
    "decoding": "decode_s",
    "saving": "file_s",
}


def chosen_way(verdict: Answer) -> Answer | None:
    """Of a verdict, or of a layout of replicas."""
    return next((way for way in verdict["ways"] if way["way"] == verdict["way"]), None)


def labelled(rows: dict[str, str]) -> str:
    return "\n".join(f"  {name:<8}{indent(text, 10 * ' ').lstrip()}" for name, text in rows.items())


def memory_rows(answer: Answer, way: Answer) -> dict[str, str]:
    card, limit = answer["hardware"], answer["verdict"]["gpu_memory_bytes"]
    ram = card["host_memory_bytes"]
    ram = f" of {gib(ram)}" if ram else " (give --host-memory if you have less)"
    cache = f", and {gib(way['cache_bytes'])} GiB for the cache" * bool(way["cache_bytes"])
    each = ", on each" * (card["gpus"] * card["replicas"] > 1)
    sliced = ", in slices" * (way["way"] == "chunkflow" and answer["verdict"]["ways"][-1]["sliced"])
    return {
        "GPU": f"{gib(way['gpu_bytes'])} GiB of {gib(limit)}{each}{sliced}",
        "RAM": f"{gib(way['host_bytes'])} GiB{ram}" + ", on each host" * (card["hosts"] > 1),
        "Disk": f"about {gib(answer['model']['file_bytes'])} GiB for the model{cache}",
    }


def _shortage(short: Answer) -> str:
    # Rounded apart, or a near miss would show the same figure twice.
    needed = gib(short["needed_bytes"] + GIB // 20)
    has = f"{'the cap is' if short['is_cap'] else 'has'} {gib(short['available_bytes'])}"
    return f"{short['stage']} needs {needed} GiB of {_MEMORIES[short['memory']]}, and {has}"


def _short_of(way: Answer) -> str:
    return ".\nAlso, ".join(map(_shortage, way["shortages"]))


def _refusal(verdict: Answer) -> str:
    lines = [f"It does not run (simulated). With ChunkFlow, {_short_of(verdict['ways'][-1])}."]
    if not verdict["changes"]:
        return f"{lines[0]}\nNo one change is enough. Try a smaller request on a larger machine."
    rows = [[c["flags"], c["meaning"]] for c in verdict["changes"]]
    return "\n".join([*lines, "Any one of these is enough:", columns(rows)])


def _gain(verdict: Answer) -> str:
    _, stock, ours = verdict["ways"]
    gain = verdict["gain_over_stock"]
    if verdict["way"] == "no offload":
        return "None: the whole model fits the GPU, so it needs no offload"
    if not stock["runs"]:
        return f"Stock offload does not run: {_short_of(stock)}"
    if not ours["runs"]:
        return f"None: with ChunkFlow, {_short_of(ours)}"
    if verdict["way"] == "chunkflow":
        return f"{gain:.2f}x the speed of stock offload, which takes {duration(stock['seconds'])}"
    why = "the DiT fits the GPU" if stock["resident_share"] == 1 else "stock offload is as fast"
    takes = f"{seconds(ours['seconds'])} s and {gib(ours['host_bytes'])} GiB of RAM"
    return f"None: {why}. ChunkFlow takes {takes}"


def summary(answer: Answer) -> str:
    verdict = answer["verdict"]
    if (way := chosen_way(verdict)) is None:
        return _refusal(verdict)
    how = "with ChunkFlow" if way["way"] == "chunkflow" else "without ChunkFlow"
    stage = way["longest_stage"]
    share = way[_TIMES[stage]] / way["seconds"]
    rows = {
        **memory_rows(answer, way),
        "Limit": f"{stage.capitalize()}, {share:.0%} of the time, by {LIMITS[way['limit']]}",
        "Gain": _gain(verdict),
    }
    first = f"It runs {how}, in {duration(way['seconds'])} from prompt to file (simulated)."
    return f"{first}\n{labelled(rows)}"


def ways(answer: Answer) -> str:
    rows = [["Way", "Request s", "Encode", "Denoise", "Decode", "Save", "GPU GiB", "RAM GiB", ""]]
    for way in answer["verdict"]["ways"]:
        times = [seconds(way[key]) if way["runs"] else "-" for key in ("seconds", *_TIMES.values())]
        note = "chosen" * (way["way"] == answer["verdict"]["way"] and not answer["service"])
        note = note if way["runs"] else "does not fit"
        rows.append(
            [WAY_NAMES[way["way"]], *times, gib(way["gpu_bytes"]), gib(way["host_bytes"]), note]
        )
    title = "One request alone on a replica" if answer["service"] else "The whole request"
    is_short = not all(way["runs"] for way in answer["verdict"]["ways"])
    margins = "\nTo fit, these peaks also need room for the allocator's gaps, and spare RAM."
    return f"{title} (simulated)\n{columns(rows)}{margins * is_short}"
