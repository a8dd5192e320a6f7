"""Feedline with 512 workers and 256 readers. See docs/scale.md."""
