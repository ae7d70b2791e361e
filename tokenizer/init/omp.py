"""`omp`: a new token is the same blend of shared tokens as it is in a donor model (arXiv 2506.06607)."""

from functools import cache

import numpy as np
from scipy import sparse
from tokenizers import Tokenizer, models

from graft.core.errors import InputError
from graft.core.progress import note, progress
from graft.models.folder import Model
from graft.models.tokenizer.reader import load_backend
from graft.models.tokenizer.token_strings import token_bytes
from graft.tokenizer.init.embeddings import (
    EmbeddingMatrices,
    EmbeddingMatrix,
    NewEmbeddings,
    read_matrices,
    vocab_size_of,
)
from graft.tokenizer.init.mean import mean, mean_of_sub_tokens
from graft.tokenizer.mapping import VocabMapping

ANCHORS_PER_TOKEN = 64
BATCH = 128


def omp(matrices: EmbeddingMatrices, mapping: VocabMapping, donor: Model) -> NewEmbeddings:
    """Fits each new token as a sparse sum of shared tokens in the donor, and takes that sum in the base.

    A token that the donor lacks is the mean of its pieces there. One that it cannot encode gets the init `mean`.
    """
    embeddings, theirs, vocabulary = mean(matrices, mapping), read_matrices(donor), _vocabulary(donor)
    our_anchors, their_anchors = anchors(mapping.old.backend, donor)
    new_bytes = token_bytes(mapping.new.backend)
    encoded = [_pieces(new_bytes.get(index, b""), vocabulary) for index in mapping.new_ids.tolist()]
    positions = [position for position, pieces in enumerate(encoded) if pieces]
    whole = sum(len(pieces) == 1 for pieces in encoded)
    note(
        f"{donor.name} has {whole:,} of {len(encoded):,} new tokens, has {len(positions) - whole:,} more in pieces, "
        f"and shares {len(our_anchors):,} old ones. The rest get the mean."
    )

    @cache
    def shares(name: str) -> sparse.csr_array:
        matrix = theirs.by_name[name]
        targets = _finite(mean_of_sub_tokens(matrix, [encoded[position] for position in positions]), matrix, donor)
        picked, weights = pursue(targets, _finite(matrix.take(their_anchors), matrix, donor), ANCHORS_PER_TOKEN)
        owners = np.repeat(np.arange(len(positions)), picked.shape[1])
        return sparse.csr_array((weights.ravel(), (owners, our_anchors[picked].ravel())))

    if positions:
        for name, matrix in matrices.by_name.items():
            counterpart = theirs.head if name in matrices.outputs else theirs.embedding
            embeddings[name][positions] = matrix.weighted_sums(shares(counterpart))
    return embeddings


def anchors(base: Tokenizer, donor: Model) -> tuple[np.ndarray, np.ndarray]:
    """The tokens that both have, matched by their bytes: ids in the base, and ids in the donor."""
    ours, theirs = {data: index for index, data in token_bytes(base).items()}, _vocabulary(donor)
    shared = [(index, theirs[data]) for data, index in ours.items() if data in theirs]
    if not shared:
        raise InputError(f"The donor {donor.name} shares no token with the base.", "Choose another donor.")
    our_ids, their_ids = np.array(shared).T
    return our_ids, their_ids


def pursue(targets: np.ndarray, atoms: np.ndarray, most: int) -> tuple[np.ndarray, np.ndarray]:
    """Orthogonal matching pursuit: for each target, at most `most` atoms and their least-squares weights."""
    batches = []
    with progress("Matching the donor's embeddings", len(targets), "tokens") as bar:
        for start in range(0, len(targets), BATCH):
            batches.append(_pursue(targets[start : start + BATCH], atoms, min(most, *atoms.shape)))
            bar.advance(len(batches[-1][0]))
    picked, weights = map(np.concatenate, zip(*batches, strict=True))
    return picked, weights


def _pursue(targets_BD: np.ndarray, atoms_AD: np.ndarray, steps: int) -> tuple[np.ndarray, np.ndarray]:
    """Keeps an orthonormal basis of each target's K picked atoms, so that a refit is one projection."""
    count, hidden_size = targets_BD.shape
    picked_BK, basis_BKD = np.zeros((count, steps), int), np.zeros((count, steps, hidden_size), np.float32)
    triangle_BKK, left_BD = np.tile(np.eye(steps), (count, 1, 1)), targets_BD.copy()
    for step in range(steps):
        scores_BA = np.abs(left_BD @ atoms_AD.T)
        np.put_along_axis(scores_BA, picked_BK[:, :step], -1, axis=1)
        picked_BK[:, step] = scores_BA.argmax(axis=1)
        atom_BD, earlier_BKD = atoms_AD[picked_BK[:, step]], basis_BKD[:, :step]
        along_BK = (earlier_BKD @ atom_BD[..., None])[..., 0]
        fresh_BD = atom_BD - (along_BK[:, None] @ earlier_BKD)[:, 0]
        length_B = np.linalg.norm(fresh_BD, axis=1)
        adds = length_B > 1e-3 * np.linalg.norm(atom_BD, axis=1)  # an atom that adds nothing gets no weight
        basis_BKD[adds, step] = fresh_BD[adds] / length_B[adds, None]
        triangle_BKK[adds, :step, step], triangle_BKK[adds, step, step] = along_BK[adds], length_B[adds]
        left_BD -= (left_BD * basis_BKD[:, step]).sum(axis=1, keepdims=True) * basis_BKD[:, step]
    return picked_BK, np.linalg.solve(triangle_BKK, basis_BKD @ targets_BD[..., None])[..., 0]


def _vocabulary(donor: Model) -> dict[bytes, int]:
    """The donor's ordinary tokens that have an embedding, by their bytes."""
    tokenizer = load_backend(donor)
    tokens, vocab_size = token_bytes(tokenizer), vocab_size_of(donor)
    if isinstance(tokenizer.model, models.WordPiece):  # it marks the insides of words, not their starts
        inside = tokenizer.model.continuing_subword_prefix.encode()
        tokens = {
            i: data.removeprefix(inside) if data.startswith(inside) else b" " + data for i, data in tokens.items()
        }
    return {data: index for index, data in tokens.items() if index < vocab_size}


def _pieces(data: bytes, vocabulary: dict[bytes, int]) -> list[int]:
    """The ids that encode `data`, longest match first, or none if the vocabulary cannot."""
    ids = []
    while data:
        length = next((length for length in range(len(data), 0, -1) if data[:length] in vocabulary), 0)
        if not length:
            return []
        ids.append(vocabulary[data[:length]])
        data = data[length:]
    return ids


def _finite(embeddings: np.ndarray, matrix: EmbeddingMatrix, donor: Model) -> np.ndarray:
    embeddings = embeddings.astype(np.float32)
    if not np.isfinite(embeddings).all():
        cause = f"{matrix.name} in the donor {donor.name} has non-finite values."
        raise InputError(cause, "Repair it with `graft heal`.")
    return embeddings
