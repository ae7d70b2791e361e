"""The Python API: one module for each command. A recipe's stages call these too."""
