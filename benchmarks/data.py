"""Speed and peak memory of tokenizing a corpus and of reading rows: python benchmarks/data.py MODEL CORPUS"""

import resource
import sys
import tempfile
import time

from graft.core.hosts import THIS_PROCESS
from graft.core.storage import locate
from graft.models.lookup import open_model
from graft.models.tokenizer.reader import load_tokenizer
from graft.trainer.data import Mixture, Source, pin_sources, tokenize

BATCHES, ROWS, LENGTH = 20, 64, 4096


def main(model: str, corpus: str) -> None:
    codec, sources = load_tokenizer(open_model(model)), [Source(path=corpus)]
    with tempfile.TemporaryDirectory() as cache:
        start = time.process_time()
        [source] = tokenize(sources, pin_sources(sources), codec, locate(cache), THIS_PROCESS)
        rate = source.tokens / (time.process_time() - start)
        print(f"tokenizing: {source.tokens:,} tokens at {rate / 1e6:.1f} million per CPU second")
        print(f"peak memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024:.0f} MiB")

        mixture, start = Mixture([source], LENGTH, seed=0), time.process_time()
        for batch in range(BATCHES):
            mixture.rows(range(batch * ROWS, (batch + 1) * ROWS))
        print(
            f"rows: {BATCHES * ROWS * LENGTH / (time.process_time() - start) / 1e6:.0f} million tokens per CPU second"
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
