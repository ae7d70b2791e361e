"""The values that new rows start from: one file for each init. Those that run the model are in trainer/embeddings."""
