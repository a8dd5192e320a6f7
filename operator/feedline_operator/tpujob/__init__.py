"""Turns a TPUJob into an Indexed Job and a headless Service."""
