"""GGUF, llama.cpp's format, for the Llama, Mistral and Qwen families."""
