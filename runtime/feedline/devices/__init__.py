"""Devices, tensors that may not be ready yet, and the copies between them.

No framework is imported until one of its devices is asked for.
"""
