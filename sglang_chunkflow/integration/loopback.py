"""Keeps all that the ranks of a single host listen on to its loopback interface."""

import logging
import socket
from typing import Any
from urllib.parse import urlsplit

from torch.distributed import TCPStore

from sglang_chunkflow import environment
from sglang_chunkflow.errors import ChunkFlowError
from sglang_chunkflow.integration.activation import activation_of
from sglang_chunkflow.integration.plugin import Original
from sglang_chunkflow.integration.worker import current_worker

logger = logging.getLogger(__name__)

_HOST = "127.0.0.1"


def rendezvous(original: Original, *args: Any, **kwargs: Any) -> Any:
    worker = current_worker()
    if worker is None or worker.server_args.nnodes != 1:
        return original(*args, **kwargs)
    for setting in environment.keep_collectives_on_loopback():
        logger.warning("ChunkFlow overrides %s: the ranks of one host meet on loopback.", setting)
    address = kwargs["distributed_init_method"]
    if address is None or kwargs["rank"] != 0:
        return original(*args, **kwargs)
    # Nobody has to find a lone rank, so any port will do.
    store = serve_store(urlsplit(address).port if kwargs["world_size"] > 1 else 0)
    return original(*args, **{**kwargs, "distributed_init_method": f"tcp://{_HOST}:{store.port}"})


def serve_store(port: int) -> TCPStore:
    """torch's own would listen on every interface. It takes this one up, if it has the port."""
    try:
        listener = socket.create_server((_HOST, port))
    except OSError as error:
        raise ChunkFlowError(
            f"The ranks cannot meet at {_HOST}:{port} ({error.strerror}). "
            "Choose another --master-port."
        ) from error
    return TCPStore(
        _HOST,
        listener.getsockname()[1],
        is_master=True,
        wait_for_workers=False,
        multi_tenant=True,
        master_listen_fd=listener.detach(),
    )


def scheduler_endpoint(original: Original, server_args: Any, *args: Any, **kwargs: Any) -> str:
    """Where `--host` names one address, SGLang's schedulers would unpickle what arrives there."""
    endpoint = original(server_args, *args, **kwargs)
    if activation_of(server_args) is None or server_args.nnodes != 1:
        return endpoint
    return f"tcp://{_HOST}:{urlsplit(endpoint).port}"
