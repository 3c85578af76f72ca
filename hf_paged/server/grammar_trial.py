"""Compiles a new grammar in a child process first, since no limit of llguidance bounds what that costs.

The child runs this file, and so it imports nothing of hf_paged.
"""

import asyncio
import hashlib
import json
import os
import signal
import sys
from contextlib import suppress

CPU_SECONDS = 1.0
WALL_SECONDS = 20.0  # on a busy machine, or on one that cannot limit a process's own time
MAX_BYTES = 128 << 20
MAX_CHILDREN = 4
MAX_KEPT = 4096


class GrammarTrials:
    def __init__(self) -> None:
        self._sizes: dict[bytes, int | None] = {}
        self._children = asyncio.Semaphore(MAX_CHILDREN)

    async def size_of(self, grammars: list[str]) -> int | None:
        """Return the bytes that compiling these takes, or None if it is past a limit. To cancel it ends the child."""
        data = json.dumps(grammars).encode()
        if (key := hashlib.sha256(data).digest()) not in self._sizes:
            async with self._children:
                size = self._sizes[key] if key in self._sizes else await _try(data)
            if len(self._sizes) >= MAX_KEPT:
                self._sizes.clear()
            self._sizes[key] = size
        return self._sizes[key]


async def _try(data: bytes) -> int | None:
    pipe, environment = asyncio.subprocess.PIPE, os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
    child = await asyncio.create_subprocess_exec(
        sys.executable, "-P", __file__, stdin=pipe, stdout=pipe, stderr=pipe, env=environment
    )
    try:
        output, errors = await asyncio.wait_for(child.communicate(data), WALL_SECONDS)
    except TimeoutError:
        return None
    finally:
        with suppress(ProcessLookupError):
            child.kill()
        await child.wait()
    if not output.startswith(b"ready"):
        raise RuntimeError(f"{sys.executable} cannot try a grammar: {errors.decode(errors='replace')}")
    return None if child.returncode else int(output.split()[-1])


def main() -> None:
    import llguidance
    import psutil

    grammars, process, vocabulary = json.load(sys.stdin), psutil.Process(), llguidance.LLTokenizer("byte")
    before = process.memory_info()
    print("ready", flush=True)
    if psutil.LINUX:
        process.rlimit(psutil.RLIMIT_CORE, (0, 0))
        process.rlimit(psutil.RLIMIT_AS, (before.vms + MAX_BYTES,) * 2)
    if psutil.POSIX:
        signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)  # whose signal ends the process, also within native code
    matchers = [llguidance.LLMatcher(vocabulary, grammar, log_level=0) for grammar in grammars]
    for matcher in matchers:
        matcher.compute_bitmask()
    print(max(0, process.memory_info().rss - before.rss))


if __name__ == "__main__":
    main()
