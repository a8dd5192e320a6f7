"""Feedline beside the other loaders. Each has a module here, with the functions that `contender` lists."""
