"""Blocks of random bytes, and a way to read them as late as a device would."""

from contextlib import contextmanager

import torch

from sglang_chunkflow.device.cpu import CpuDevice
from sglang_chunkflow.store.binding import unbind
from sglang_chunkflow.store.host_block import HostBlock

DTYPES = (torch.bfloat16, torch.float32, torch.float8_e4m3fn, torch.int8)


def raw(tensor):
    return tensor.detach().contiguous().flatten().view(torch.uint8)


def parameter(tensor):
    return torch.nn.Parameter(tensor, requires_grad=False)


def random_parameters(rng, largest=60):
    """Mixed types, odd sizes and transposed layouts."""
    generator = torch.Generator().manual_seed(rng.getrandbits(32))
    parameters = {}
    for index in range(rng.randint(0, 6)):
        dtype, rows, columns = rng.choice(DTYPES), rng.randint(1, largest), rng.randint(2, largest)
        shape = (rows, columns * dtype.itemsize)
        tensor = torch.randint(256, shape, dtype=torch.uint8, generator=generator).view(dtype)
        parameters[f"w{index}"] = parameter(tensor.t() if rng.random() < 0.3 else tensor)
    return parameters


def packable_parameters(rng):
    """Trained-looking weights among ones that cannot shrink. `w0` is cacheable."""
    generator = torch.Generator().manual_seed(rng.getrandbits(32))
    parameters = random_parameters(rng)
    for index in range(rng.randint(0, 3)):
        shape = (rng.randint(60, 90), rng.randint(60, 150))
        weight = torch.randn(shape, generator=generator).to(rng.choice(DTYPES[:2]))
        parameters[f"w{2 * index}"] = parameter(weight.t() if rng.random() < 0.3 else weight)
    return parameters


def host(parameters, device, **options):
    block = HostBlock(parameters, device, pin=device.pin, **options)
    unbind(block.weights, device.torch_device)
    return block


@contextmanager
def queued_compute(device):
    """Python runs ahead of compute, as it always does on a GPU."""
    if isinstance(device, CpuDevice):
        with device.on_stream(device.new_stream()):
            yield
    else:
        yield


def read_late(device, tensors, into):
    """Appends the tensors' bytes to `into`, as they are when the current stream gets here."""
    views = [tensor.detach() for tensor in tensors]
    if isinstance(device, CpuDevice):
        device.current_stream().submit(lambda: into.append([raw(view).clone() for view in views]))
    else:
        into.append([raw(view).clone() for view in views])


def synchronize(device):
    (device if isinstance(device, CpuDevice) else torch.cuda).synchronize()


def dawdle(device, stream, milliseconds):
    """Holds a CUDA stream up. The CPU device's streams lag by themselves."""
    if not isinstance(device, CpuDevice):
        with torch.cuda.stream(stream._stream):
            torch.cuda._sleep(int(milliseconds * 2e6))
