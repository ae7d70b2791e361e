"""Runs graft on another machine over SSH: the connection, the installation, and the programs that run there."""
