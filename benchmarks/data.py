"""Speed and peak memory of tokenizing a corpus and of reading batches: python benchmarks/data.py MODEL CORPUS"""

import resource
import sys
import tempfile
import time

from graft.core.hosts import THIS_PROCESS
from graft.core.storage import locate
from graft.models.lookup import open_model
from graft.models.tokenizer.reader import load_tokenizer
from graft.trainer.data import DataSource, Mixture, pin_sources, tokenize

BATCHES, BATCH_SIZE, LENGTH = 20, 64, 4096


def main(model: str, corpus: str) -> None:
    tokenizer, sources = load_tokenizer(open_model(model)), [DataSource(path=corpus)]
    with tempfile.TemporaryDirectory() as cache:
        start = time.process_time()
        [source] = tokenize(sources, pin_sources(sources), tokenizer, locate(cache), THIS_PROCESS)
        rate = source.tokens / (time.process_time() - start)
        print(f"tokenizing: {source.tokens:,} tokens at {rate / 1e6:.1f} million per CPU second")
        print(f"peak memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024:.0f} MiB")

        mixture, start = Mixture([source], LENGTH, seed=0), time.process_time()
        for batch in range(BATCHES):
            mixture.batch(range(batch * BATCH_SIZE, (batch + 1) * BATCH_SIZE))
        rate = BATCHES * BATCH_SIZE * LENGTH / (time.process_time() - start)
        print(f"batches: {rate / 1e6:.0f} million tokens per CPU second")


if __name__ == "__main__":
    main(*sys.argv[1:])
