"""The text that an init runs the model on, and what the whole corpus says about each new token."""

from dataclasses import dataclass
from functools import cached_property
from importlib.resources import files

import numpy as np
from scipy import sparse

from graft.core.corpus import read_corpus
from graft.tokenizer.init.contexts import neighbour_profiles, neighbours, token_stream
from graft.tokenizer.mapping import VocabMapping

BATCH = 4  # snippets
PROFILE_WIDTH = 48
# English goes between the corpus's snippets, so that new tokens learn to stay out of other text.
ENGLISH = files("graft") / "configs" / "sample" / "en.train.jsonl"
ENGLISH_EVERY = 8  # snippets
ENGLISH_OVERLAP = 0.2  # of token frequencies, with the sample: 0.43 for English, 0.24 for code, 0.09 for Finnish
CORPUS_SHARE = 0.8  # of a target


@dataclass(frozen=True)
class Snippets:
    ids: np.ndarray  # [snippets, 1 + length] in the new vocabulary, each after the start token
    from_corpus: np.ndarray  # for each snippet

    @property
    def length(self) -> int:
        return self.ids.shape[1] - 1

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, part: slice) -> "Snippets":
        return Snippets(self.ids[part], self.from_corpus[part])


class CalibrationText:
    def __init__(self, mapping: VocabMapping, seed: int) -> None:
        self.mapping, self.seed = mapping, seed
        self._corpus = token_stream(mapping.new, mapping.texts)
        self._english = token_stream(mapping.new, list(read_corpus(str(ENGLISH))))
        self._pairs = neighbours(self._corpus, len(mapping.source), [1])
        uses = mapping.counts[mapping.new_ids] + 0.5
        self.frequency_K = (uses / (mapping.counts.sum() + 0.5 * len(uses))).astype(np.float32)

    @cached_property
    def is_english(self) -> bool:
        """Whether the corpus is much like the English sample, so that its new tokens belong in English too."""
        size = len(self.mapping.source)
        corpus, english = (np.bincount(ids, minlength=size) / len(ids) for ids in (self._corpus, self._english))
        return np.minimum(corpus, english).sum() > ENGLISH_OVERLAP

    def corpus(self, length: int) -> np.ndarray:
        return self._cut(self._corpus, length)

    def english(self, length: int, tokens: int | None) -> Snippets:
        """Whole batches, up to about `tokens` tokens."""
        count = -(-min(len(self._english), tokens or len(self._english)) // length)
        return self._mixed(np.zeros((0, length), int), np.zeros(count + -count % BATCH, bool))

    def with_english(self, corpus: np.ndarray, tokens: int | None) -> Snippets:
        """Whole batches of these snippets, with English among them, up to about `tokens` tokens."""
        count = len(corpus) + len(corpus) // (ENGLISH_EVERY - 1)
        count = count if tokens is None else min(count, -(-tokens // corpus.shape[1]))
        return self._mixed(corpus, np.arange(1, count + -count % BATCH + 1) % ENGLISH_EVERY > 0)

    def targets(self, snippets: Snippets) -> sparse.csr_array:
        """[N, K]: where a new token comes next, a distribution over the new tokens. Elsewhere, zeros.

        It blends that token with all those that follow the same token in the corpus, so one position teaches many.
        """
        before_N, places_N = snippets.ids[:, :-1].ravel(), self.mapping.new_places[snippets.ids[:, 1:].ravel()]
        new = np.flatnonzero(places_N >= 0)
        seen_NK = sparse.csr_array((np.ones(len(new)), (new, places_N[new])), (len(places_N), len(self.frequency_K)))
        usual_NK = self._pairs[before_N][:, self.mapping.new_ids] + seen_NK
        share_N = CORPUS_SHARE * (places_N >= 0) * snippets.from_corpus.repeat(snippets.length)
        blend_NK = sparse.diags_array(share_N / np.maximum(usual_NK.sum(axis=1), 1)) @ usual_NK
        return (blend_NK + sparse.diags_array(1 - share_N) @ seen_NK).astype(np.float32).tocsr()

    def features(self, *, as_input: bool) -> np.ndarray:
        """[K, F]: a constant, then uncorrelated features of each new token's frequency and neighbours.

        An input embedding must say what comes next, and an output embedding must match what came before.
        """
        counts = (self._pairs if as_input else self._pairs.T.tocsr())[self.mapping.new_ids]
        raw_KF = np.c_[neighbour_profiles(counts, PROFILE_WIDTH, self.seed), np.log(self.frequency_K)].astype(float)
        shares_K = self.frequency_K / self.frequency_K.sum()
        raw_KF -= shares_K @ raw_KF
        variances, axes = np.linalg.eigh(raw_KF.T * shares_K @ raw_KF)
        return np.c_[np.ones(len(raw_KF)), raw_KF @ axes / np.sqrt(variances + 1e-4)].astype(np.float32)

    def _mixed(self, corpus: np.ndarray, from_corpus: np.ndarray) -> Snippets:
        length = corpus.shape[1]
        ids = np.full((len(from_corpus), 1 + length), self.mapping.new.start, np.int32)
        for chosen, snippets in ((from_corpus, corpus), (~from_corpus, self._cut(self._english, length))):
            ids[chosen, 1:] = np.resize(snippets, (chosen.sum(), length))
        return Snippets(ids, from_corpus)

    def _cut(self, stream: np.ndarray, length: int) -> np.ndarray:
        """Snippets in a seeded order. The last one wraps round."""
        snippets = np.resize(stream, (-(-len(stream) // length), length))
        return np.random.default_rng(self.seed).permutation(snippets)
