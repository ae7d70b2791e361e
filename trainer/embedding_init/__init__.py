"""The initializations of new embeddings that run the model.

N positions, D hidden size, K new tokens, F features of a token, V a block of the old vocabulary.
"""
