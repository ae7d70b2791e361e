import json
import math
import pickle

from upath import UPath

from graft.core.hosts import THIS_PROCESS
from graft.trainer.data.cache import SourceCache
from graft.trainer.data.encoders import encoder_for
from graft.trainer.data.held_out import HeldOut


class BackwardHosts:
    """Pickles work as a cluster does, and ends the tasks in reverse."""

    count = 3

    def __init__(self):
        self.tasks = []

    def spread(self, work, tasks):
        self.tasks += tasks
        for number, task in reversed(list(enumerate(tasks))):
            yield number, pickle.loads(pickle.dumps(work))(pickle.loads(pickle.dumps(task)))


def tokenized(pin, tokenizer, cache, tokens=math.inf, hosts=THIS_PROCESS, held_out=None, chat=None, length=0):
    encoder = encoder_for(pin.source, tokenizer, chat, length)
    return SourceCache(UPath(cache), pin, encoder, held_out or HeldOut()).tokenized(tokens, hosts)


def write(path, texts):
    path.write_bytes("".join(json.dumps({"text": text, "title": "a title"}) + "\n" for text in texts).encode())


def documents(source):
    found = []
    for token in source.read(0, source.tokens).tolist():
        if token >= 2**31:
            found.append([])
        found[-1].append(token % 2**31)
    return found


def files(folder):
    return {str(file).removeprefix(str(folder)): file.read_bytes() for file in folder.glob("**/*.*")}
