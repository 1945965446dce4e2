"""What travels on `ServerArgs` from the launcher to each worker, and turns the hooks on there."""

from dataclasses import dataclass
from typing import Any

from sglang_chunkflow.exchange_settings import ExchangeSettings
from sglang_chunkflow.integration import log_levels, plugin, targets, versions
from sglang_chunkflow.settings import Settings

ATTRIBUTE = "_chunkflow_activation"


@dataclass(frozen=True)
class Activation:
    """Making one installs the server's hooks in this process, or raises.

    Unpickling makes one too. So a worker in which the plugin failed to load stops at start-up,
    and cannot go on to serve as stock.
    """

    settings: Settings | None
    measured: bool
    exchange: ExchangeSettings | None = None

    def __post_init__(self) -> None:
        plugin.check_entry()
        plugin.install({**targets.SERVER, **versions.current().SERVER})
        if self.settings is not None:
            log_levels.quiet_stock_offload()

    def __reduce__(self) -> tuple[Any, ...]:
        return Activation, (self.settings, self.measured, self.exchange)


def activation_of(server_args: object) -> Activation | None:
    return getattr(server_args, ATTRIBUTE, None)
