"""Shows where a tokenizer cuts a text."""

from graft.models.tokenizer.reader import Tokenizer


def pieces(codec: Tokenizer, text: str) -> list[tuple[str, int]]:
    """The text cut at token boundaries into whole characters, each piece with the number of tokens spent on it."""
    codec.backend.encode_special_tokens = True
    ends: list[int] = []
    counts: list[int] = []
    for start, end in codec.backend.encode(text, add_special_tokens=False).offsets:
        if ends and (start < ends[-1] or end == ends[-1] or ends[-1] == 0):  # no character ends before this token
            ends[-1], counts[-1] = max(end, ends[-1]), counts[-1] + 1
        else:
            ends.append(end)
            counts.append(1)
    if not counts:
        return [(text, 0)] if text else []
    cuts = [0, *ends[:-1], len(text)]
    return [(text[cuts[i] : cuts[i + 1]], count) for i, count in enumerate(counts)]
