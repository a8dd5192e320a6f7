"""Turns a TPUJob into an Indexed Job for each slice and a headless Service, and restarts them as one."""
