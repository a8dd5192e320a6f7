"""Feedline keeps accelerators fed."""
