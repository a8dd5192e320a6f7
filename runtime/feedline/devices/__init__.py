"""Devices, and the names that Feedline knows them by."""
