"""The one reader and editor of tokenizer files."""
