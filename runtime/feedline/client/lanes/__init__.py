"""A reader's side of a stream: it gathers its lanes' blocks, joins them, and finds where the epoch ends."""
