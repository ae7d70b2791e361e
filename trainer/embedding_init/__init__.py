"""The inits that run the model.

N positions, D width, K new tokens, F features of a token, V a block of the old vocabulary.
"""
