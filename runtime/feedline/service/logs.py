"""One log format for every server and process."""

import logging


def configure_logging(level: str, origin: str) -> None:
    """Only Feedline's own logger, so that users' code and libraries keep theirs."""
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter(f"%(asctime)s %(levelname)s {origin}: %(message)s"))
    logger = logging.getLogger("feedline")
    logger.handlers = [handler]
    logger.setLevel(level.upper())
    logger.propagate = False
