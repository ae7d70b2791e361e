"""Vocabulary expansion: learn/ chooses new tokens, init/ initializes their embeddings, and expand.py joins the two."""
