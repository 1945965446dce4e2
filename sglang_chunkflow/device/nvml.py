"""What NVIDIA's management library says of the links. Every query only reads."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Pcie:
    """The link as it runs now. An idle card drops to a lower generation."""

    generation: int
    width: int
    card_generation: int | None = None


class Nvml:
    """Queries to the library. An answer is `None` if it is missing, or the driver will not say."""

    def __init__(self) -> None:
        self.error: str | None = None
        try:
            import pynvml  # type: ignore[import-untyped]

            pynvml.nvmlInit()
            self._library = pynvml
        except ImportError:
            self.error = "nvidia-ml-py is not installed"
        except pynvml.NVMLError as error:
            self.error = str(error)

    def _ask(self, query: str, *arguments: Any) -> Any:
        if self.error or any(argument is None for argument in arguments):
            return None
        try:
            return getattr(self._library, query)(*arguments)
        except (self._library.NVMLError, AttributeError):  # Old bindings lack the newer queries.
            return None

    def _handle(self, bus_id: str | None) -> Any:
        # Not by index: NVML ignores CUDA_VISIBLE_DEVICES, and may order the cards differently.
        return self._ask("nvmlDeviceGetHandleByPciBusId", bus_id)

    def driver(self) -> str | None:
        return self._ask("nvmlSystemGetDriverVersion")

    def count(self) -> int | None:
        return self._ask("nvmlDeviceGetCount")

    def pcie(self, bus_id: str | None) -> Pcie | None:
        handle = self._handle(bus_id)
        generation = self._ask("nvmlDeviceGetCurrPcieLinkGeneration", handle)
        width = self._ask("nvmlDeviceGetCurrPcieLinkWidth", handle)
        card = self._ask("nvmlDeviceGetGpuMaxPcieLinkGeneration", handle)
        return Pcie(generation, width, card) if generation and width else None

    def pcie_distance(self, first: str | None, second: str | None) -> int | None:
        """From 0 on one board, through 10 behind one switch, to 50 across CPU sockets."""
        return self._ask("nvmlDeviceGetTopologyCommonAncestor", *map(self._handle, (first, second)))

    def nvlink(self, first: str | None, second: str | None) -> bool | None:
        if self.error:
            return None
        handles, kind = map(self._handle, (first, second)), self._library.NVML_P2P_CAPS_INDEX_NVLINK
        status = self._ask("nvmlDeviceGetP2PStatus", *handles, kind)
        if status in (None, self._library.NVML_P2P_STATUS_UNKNOWN):
            return None
        return status == self._library.NVML_P2P_STATUS_OK
