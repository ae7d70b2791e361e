"""Tiny models of any type, built by transformers and cached beside it."""

import hashlib
import shutil
import tempfile
from pathlib import Path

from filelock import FileLock
from tokenizers import Tokenizer

from tests.support.outside import ORACLES, missing, run_oracle
from tests.support.tiny import read_json, tokenizer_json, write_json, write_tokenizer

SCRIPTS = Path(__file__).parent / "oracles"
MEDIA_TOKENS = [f"<|media_{i}|>" for i in range(5)]


def transformers_version():
    found = next(ORACLES.glob("lib/*/site-packages/transformers-*.dist-info"), None)
    if not found:
        missing("the oracle environment")
    return found.stem.removeprefix("transformers-")


def all_model_types():
    return run_oracle(SCRIPTS / "model_types.py")


def build_models(model_types):
    """Returns the folder that holds TYPE/base and TYPE/chat, and for each type that cannot be built, why not."""
    sources = [Path(__file__), *(SCRIPTS / name for name in ("build.py", "loading.py", "tiny_configs.py"))]
    key = hashlib.sha256(b"".join(file.read_bytes() for file in sources) + tokenizer_json().encode()).hexdigest()
    cache = ORACLES / "tiny-models" / f"{transformers_version()}-{key[:12]}"
    cache.mkdir(parents=True, exist_ok=True)
    with FileLock(cache / "lock"):
        record = cache / "faults.json"
        faults = read_json(record) if record.exists() else {}
        if wanted := [name for name in model_types if name not in faults]:
            for name in wanted:
                shutil.rmtree(cache / name, ignore_errors=True)
            with tempfile.TemporaryDirectory() as tokenizer:
                _write_tokenizer(Path(tokenizer))
                faults |= run_oracle(SCRIPTS / "build.py", cache, tokenizer, *wanted)
            write_json(record, faults)
    return cache, {name: faults[name] for name in model_types if faults[name]}


def _write_tokenizer(folder):
    write_tokenizer(folder)
    tokenizer = Tokenizer.from_str(tokenizer_json())
    tokenizer.add_special_tokens(MEDIA_TOKENS)
    tokenizer.save(str(folder / "tokenizer.json"))
