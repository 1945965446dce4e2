"""Hosts that refuse to pin or are short of memory, and weights that lie in a checkpoint."""

from safetensors.torch import load_file, save_file

from sglang_chunkflow.device import host_memory


def refuse_pinning(rank, above_bytes):
    device = rank.streamer.device
    pin = device.pin
    device.pin = lambda buffer: buffer.nbytes <= above_bytes and pin(buffer)


def leave_host_memory(monkeypatch, *amounts):
    """Each block that is copied finds the next amount, and then the last one."""
    from sglang_chunkflow.integration import loading

    left, unbind = list(amounts), loading.unbind

    def finish_block(*arguments):
        unbind(*arguments)
        left[:] = left[1:] or left

    monkeypatch.setattr(loading, "unbind", finish_block)
    monkeypatch.setattr(host_memory, "available_bytes", lambda: left[0])


def from_checkpoint(model, path):
    """As SGLang loads it: views of the file, but for the fused weights."""
    save_file({name: weight.clone() for name, weight in model.state_dict().items()}, path)
    model.load_state_dict(load_file(path), assign=True)
    for block in (*model.a, *model.b):
        block.fuse()
    return model
