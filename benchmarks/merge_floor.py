"""A bare reader, which does not import graft: python benchmarks/merge_floor.py [--write OUT] FILE...

With --write it also writes and syncs one file of an input's size, as any merge must.
"""

import os
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

BLOCK = 1 << 18


def main(files, out=None):
    size, threads = os.path.getsize(files[0]), len(os.sched_getaffinity(0))

    def read_share(thread):
        buffers = [bytearray(BLOCK) for _ in files]
        for offset in range(thread * BLOCK, size, threads * BLOCK):
            for source, buffer in zip(sources, buffers, strict=True):
                os.preadv(source, [buffer], offset)
            if out:
                os.pwrite(target, buffers[0], offset)

    with ExitStack() as stack, ThreadPoolExecutor(threads) as pool:
        sources = [stack.enter_context(open(file, "rb")).fileno() for file in files]
        target = stack.enter_context(open(out, "wb")).fileno() if out else None
        list(pool.map(read_share, range(threads)))
        if out:
            os.fsync(target)


if __name__ == "__main__":
    if sys.argv[1] == "--write":
        main(sys.argv[3:], sys.argv[2])
    else:
        main(sys.argv[1:])
