"""Initializes the embeddings of new tokens. The inits that run the model are in trainer/embedding_init."""
