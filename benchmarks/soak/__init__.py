"""Faults injected into a running service, with every byte checked. See docs/faults.md."""
