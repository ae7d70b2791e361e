"""GGUF, llama.cpp's format, for text decoders."""
