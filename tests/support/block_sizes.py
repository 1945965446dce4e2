"""The sizes of a large model's blocks."""

from sglang_chunkflow.planning.residency import BundleSize
from sglang_chunkflow.units import MIB

# A Wan 14B block in MiB: fused QKV, two FFN matrices, five square ones, and small change.
BLOCK = [size * MIB for size in (150, 135, 135, 50, 50, 50, 50, 50, 1)]
WAN = (tuple(BundleSize(size, size) for size in BLOCK),) * 40
# Packed, with the text keys' and values' projections marked.
PACKED = (tuple(BundleSize(n, n * 7 // 10, i in (3, 4)) for i, n in enumerate(BLOCK)),) * 40
