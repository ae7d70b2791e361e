"""From a corpus or a word list to new tokens, each with the merge that makes it."""
