"""The one exception that users are meant to read."""


class ChunkFlowError(ValueError):
    """A request that cannot be met. The message names the cause and the fix."""
