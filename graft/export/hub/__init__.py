"""Uploads exports to the Hugging Face Hub."""
