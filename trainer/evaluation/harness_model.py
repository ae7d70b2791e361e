"""graft's scorer and generator as a model of lm-evaluation-harness, which then needs no torch."""

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
from lm_eval.api.instance import Instance
from lm_eval.api.model import LM
from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from graft.core.errors import InputError
from graft.core.fingerprint import digest
from graft.core.hosts import Hosts
from graft.core.progress import progress
from graft.models.decoder import StoredDecoder
from graft.models.tokenizer.chat import read_chat_template, render_chat
from graft.trainer.evaluation.packing import LogProbs, Packed, Request, pack_requests, pack_shared
from graft.trainer.evaluation.runner import Runner
from graft.trainer.evaluation.sampling import Prompt, model_settings, read_sampling
from graft.trainer.evaluation.task_files import Item
from graft.trainer.evaluation.tasks import encode_choices, with_start

if TYPE_CHECKING:
    from graft.trainer.layerwise import LayerwiseModel

_OPEN_END = "\ue000"  # marks where an unfinished last message stops


class HarnessModel(LM):
    """Tokenizes here, as the harness's `hf` back end does, and gives each kind of request to the hosts at once."""

    def __init__(self, decoder: StoredDecoder, runner: Runner, hosts: Hosts, max_length: int | None) -> None:
        super().__init__()
        self.max_length = max_length or decoder.architecture.max_position_embeddings
        self._decoder, self._run = decoder, partial(runner.run, hosts=hosts)
        self._tokenizer = decoder.tokenizer.with_special_tokens()

    def loglikelihood(self, requests: list[Instance]) -> list[tuple[float, bool]]:
        """Continuations of one context are the choices of one item, so a token that spans the join moves them all."""
        choices: dict[str, dict[str, None]] = {}
        for request in requests:
            choices.setdefault(request.args[0], {})[request.args[1]] = None
        encoded: dict[tuple[str, str], Request] = {}
        for context, own in choices.items():
            item = encode_choices(self._tokenizer, Item(context, tuple(own), 0), self.max_length)
            encoded |= zip(((context, choice) for choice in own), item.requests, strict=True)
        size = sum(len("".join([context, *own]).encode()) for context, own in choices.items())
        sums, is_greedy = self._run(partial(_score, pack_shared(self._decoder.architecture, [*encoded.values()], size)))
        results = dict(zip(encoded, zip(sums.tolist(), is_greedy.tolist(), strict=True), strict=True))
        return [results[request.args] for request in requests]

    def loglikelihood_rolling(self, requests: list[Instance]) -> list[float]:
        """Uses the harness's own windows, so that its figures compare with published ones."""
        tokenizer, texts = self._tokenizer, [request.args[0] for request in requests]
        windows, owners = [], []
        for number, ids in enumerate(tokenizer.encode(texts)):
            for window in get_rolling_token_windows(with_start(tokenizer, ids), tokenizer.start, self.max_length, 1):
                windows.append(Request(*make_disjoint_window(window)))
                owners.append(number)
        packed = pack_requests(windows, sum(len(text.encode()) for text in texts), branches=False)
        sums = np.bincount(np.array(owners, int), self._run(partial(_score, packed)).sums, len(texts))
        return sums.tolist()

    def generate_until(self, requests: list[Instance]) -> list[str]:
        stated = model_settings(self._decoder.model)
        prompts = [self._prompt(request.args[0], request.args[1], stated) for request in requests]
        texts = []
        for prompt, answer in zip(prompts, self._run(partial(_generate, prompts)), strict=True):
            text = self._tokenizer.backend.decode(answer[:-1] if answer[-1] in self._tokenizer.stop_ids else answer)
            texts.append(postprocess_generated_text(text, list(prompt.until), None))
        return texts

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        """Without a generation prompt, the last message is the start of an answer, which the model is to go on with."""
        model = self._decoder.model
        template = read_chat_template(model, self._tokenizer)
        if not template:
            raise InputError(f"{model.name} has no chat template.", "Score it without one.")
        if add_generation_prompt:
            return render_chat(model, template, chat_history)
        *earlier, last = chat_history
        text = render_chat(model, template, [*earlier, last | {"content": last["content"] + _OPEN_END}], False)
        return text.rpartition(_OPEN_END)[0]

    def chat_template(self, chat_template: bool | str = False) -> str | None:
        template = read_chat_template(self._decoder.model, self._tokenizer) if chat_template else None
        return template.text if template else None

    @property
    def tokenizer_name(self) -> str:
        """The key of the harness's cache of prompts, which depend only on the template."""
        return digest(repr(read_chat_template(self._decoder.model, self._tokenizer)))

    def _prompt(self, context: str, options: dict[str, Any], stated: dict[str, Any]) -> Prompt:
        asked: dict[str, Any] = dict(normalize_gen_kwargs(options))
        room = self.max_length - asked["max_gen_toks"]
        if room < 1:
            cause = f"A task asks for {asked['max_gen_toks']:,} new tokens, and the limit is {self.max_length:,}."
            raise InputError(cause, "Lower its max_gen_toks, or raise sequence_length if you have set it.")
        [ids] = self._tokenizer.encode([context])
        ids, until = with_start(self._tokenizer, ids, always=not ids), tuple(filter(None, asked["until"]))
        return Prompt(ids[-room:], asked["max_gen_toks"], read_sampling(stated | asked, "An lm-eval task"), until)


def _score(packed: Packed, model: "LayerwiseModel") -> LogProbs:
    from graft.trainer.evaluation.scoring import score_packed

    with progress("score", packed.bytes, "bytes") as bar:
        [log_probs] = score_packed(model, [packed], bar.advance)
    return log_probs


def _generate(prompts: Sequence[Prompt], model: "LayerwiseModel") -> list[list[int]]:
    from graft.trainer.evaluation.generation import generate

    return generate(model, prompts)
