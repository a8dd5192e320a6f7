"""Which record stands at each position of an epoch. Frozen under ORDER_VERSION."""

import hashlib
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from feedline.errors import ConfigError
from feedline.pipeline.fingerprint import Fingerprint
from feedline.pipeline.keys import ORDER_VERSION, Words, derive_words, scramble
from feedline.pipeline.permutation import permute


class Sampler:
    """Draws records with replacement, each draw on its own."""

    def __init__(self, weights: ArrayLike, count: int, records: int) -> None:
        try:
            values = np.asarray(weights, dtype="<f8")
        except (TypeError, ValueError) as error:
            raise ConfigError(f"sample's weights must be numbers: {error}") from None
        if values.shape != (records,):
            raise ConfigError(
                f"sample needs one weight for each of the {records} records, but got shape {values.shape}"
            )
        if (bad := np.flatnonzero(~np.isfinite(values) | (values < 0))).size:
            raise ConfigError(
                f"sample's weights must be finite and not negative, but weight {bad[0]} is {values[bad[0]]}"
            )
        if not values.any():
            raise ConfigError("sample needs at least one weight above zero")
        cumulative = np.cumsum(values / values.max())
        self._bounds = cumulative / cumulative[-1]
        self.count = count
        self.digest = hashlib.sha256(self._bounds).hexdigest()[:16]

    def draw(self, draws: Words, seed: int, epoch: int) -> Words:
        first, second = derive_words(b"sample", (seed, epoch), 2)
        uniform = (scramble(scramble(draws, first), second) >> np.uint64(11)) * 2.0**-53
        return np.searchsorted(self._bounds, uniform, side="right").astype(np.uint64)


@dataclass(frozen=True)
class Order:
    records: int
    shuffled: bool = False
    sampler: Sampler | None = None

    @property
    def rows(self) -> int:
        """The length of an epoch."""
        return self.sampler.count if self.sampler else self.records

    def locate(self, positions: Words, seed: int, epoch: int) -> tuple[Words, Words]:
        """The record at each position, and a draw number that tells apart two draws of one record."""
        draws = permute(positions, self.rows, seed, epoch) if self.shuffled else positions
        return (self.sampler.draw(draws, seed, epoch) if self.sampler else draws), draws

    def fingerprint(self) -> Fingerprint:
        sample = f"{self.sampler.count} by weights {self.sampler.digest}" if self.sampler else None
        return {"version": ORDER_VERSION, "records": self.records, "shuffle": self.shuffled, "sample": sample}
