"""Opens a gate that one pause has held shut for too long. Run as a script; imports no package.

It is a process, not a thread, because the call that blocks inside a pause may hold the GIL.
Word 0 of the shared page counts escapes. Every other word is a gate: 0 when open, otherwise the
serial number of the pause that shut it.
"""

import mmap
import select
import signal
import sys
import time

_LOOKS_PER_PATIENCE = 5


def watch(descriptor: int, patience_s: float) -> None:
    words = memoryview(mmap.mmap(descriptor, 0)).cast("I")
    shut_since: dict[tuple[int, int], float] = {}
    # Standard input closes when the owner ends, however it ends.
    while not select.select([sys.stdin], [], [], patience_s / _LOOKS_PER_PATIENCE)[0]:
        now = time.monotonic()
        shut = [(gate, serial) for gate, serial in enumerate(words) if gate and serial]
        shut_since = {pause: shut_since.get(pause, now) for pause in shut}
        for (gate, _), since in shut_since.items():
            if now - since >= patience_s:
                words[0] += 1
                words[gate] = 0


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The owner may need rescuing as it shuts down.
    watch(int(sys.argv[1]), float(sys.argv[2]))
