"""Speed and peak memory of tokenizing a corpus and of reading batches: python benchmarks/data.py MODEL CORPUS"""

import math
import resource
import sys
import tempfile
import time

from graft.core.hosts import THIS_PROCESS
from graft.core.storage import locate
from graft.models.lookup import open_model
from graft.models.tokenizer.reader import load_tokenizer
from graft.trainer.data import DataSource, Mix, Mixture
from graft.trainer.data.cache import SourceCache
from graft.trainer.data.encoders import TextEncoder
from graft.trainer.data.held_out import HeldOut
from graft.trainer.data.pins import Pin

BATCHES, BATCH_SIZE, LENGTH = 20, 64, 4096


def main(model: str, corpus: str) -> None:
    tokenizer, pin = load_tokenizer(open_model(model)), Pin.of(DataSource(path=corpus))
    with tempfile.TemporaryDirectory() as cache:
        start = time.process_time()
        tokens = SourceCache(locate(cache), pin, TextEncoder(pin.source, tokenizer), HeldOut())
        source = tokens.tokenized(math.inf, THIS_PROCESS)
        rate = source.tokens / (time.process_time() - start)
        print(f"tokenizing: {source.tokens:,} tokens at {rate / 1e6:.1f} million per CPU second")
        print(f"peak memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024:.0f} MiB")

        mixture, start = Mixture({0: source}, Mix(LENGTH, ((0, 1),)), seed=0), time.process_time()
        for batch in range(BATCHES):
            mixture.batch(range(batch * BATCH_SIZE, (batch + 1) * BATCH_SIZE))
        rate = BATCHES * BATCH_SIZE * LENGTH / (time.process_time() - start)
        print(f"batches: {rate / 1e6:.0f} million tokens per CPU second")


if __name__ == "__main__":
    main(*sys.argv[1:])
