"""Reads models from the Hugging Face Hub."""
