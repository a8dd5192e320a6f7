"""Every target, by name."""

from tests.fuzz import stored_targets, tensorflow_targets, wire_targets

TARGETS = wire_targets.TARGETS | stored_targets.TARGETS | tensorflow_targets.TARGETS
