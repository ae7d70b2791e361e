"""Chooses new tokens: by continued BPE, by SentencePiece, or from a list of words."""
