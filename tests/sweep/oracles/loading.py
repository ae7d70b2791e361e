"""Loading and running a model folder, alike in transformers 5 and 4.57."""

import re
import signal
import warnings
from contextlib import contextmanager

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

IDS = [0, 17, 300, 45, 383, 99, 260, 7, 131, 350, 64, 200]  # longer than any sliding window
TEXT = "The river runs past the old town. 강은 오래된 마을을 지나 흐른다.<|im_end|>"

torch.set_grad_enabled(False)
torch.set_num_threads(1)
transformers.logging.set_verbosity(transformers.logging.CRITICAL)
transformers.logging.disable_progress_bar()
warnings.simplefilter("ignore")


class Fault(Exception):
    """What is wrong with a model."""


def require(holds, fault):
    if not holds:
        raise Fault(fault)


@contextmanager
def time_limit(seconds):
    """Limits CPU time, so that a busy machine gives the same result."""

    def stop(*_):
        raise Fault(f"takes over {seconds} seconds")

    signal.signal(signal.SIGPROF, stop)
    signal.setitimer(signal.ITIMER_PROF, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


def fault_of(check, *arguments):
    """Runs a check, and returns what it found wrong, or None."""
    try:
        with time_limit(60):
            check(*arguments)
    except Fault as fault:
        return str(fault)
    except Exception as error:
        return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
    return None


def auto_class(config):
    """A multimodal model is built and loaded whole, as it is published."""
    if config.model_type in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES:
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def load(folder, config=None, spare=None):
    """Loads a model that must have every tensor that its config implies, and no other unless it matches `spare`."""
    config = config or transformers.AutoConfig.from_pretrained(folder)
    model, report = auto_class(config).from_pretrained(
        folder, config=config, dtype=torch.float32, output_loading_info=True, ignore_mismatched_sizes=True
    )
    if spare:
        report["unexpected_keys"] = [name for name in report["unexpected_keys"] if not re.search(spare, name)]
    misfits = [f"{kind} {min(map(str, names))} ({len(names)})" for kind, names in report.items() if names]
    require(not misfits, "; ".join(misfits))
    return model.eval()


def load_tokenizer(folder):
    return transformers.AutoTokenizer.from_pretrained(folder)


def logits(model, ids=IDS, use_cache=False):
    torch.manual_seed(0)  # some routers draw random numbers even in evaluation
    found = model(input_ids=torch.tensor([ids]), use_cache=use_cache).logits[0]
    require(not found.isnan().any(), "the logits hold NaN")
    return found


def is_close(found, expected):
    if found.shape != expected.shape:
        return False
    scale = expected.float().nan_to_num(neginf=0).abs().clamp(max=1e6).median().item() if expected.numel() else 0
    return torch.allclose(found.float(), expected.float(), rtol=1e-3, atol=1e-3 * scale + 1e-7, equal_nan=True)


def require_close(found, expected, what):
    require(found.shape == expected.shape, f"{what}: shape {list(found.shape)}, not {list(expected.shape)}")
    if not is_close(found, expected):
        raise Fault(f"{what}: off by {(found.float() - expected.float()).abs().max():.2g}")
