"""Numbers one pipeline's readers from 1 up, which spreads them evenly over the workers. No I/O or clock."""

# A move costs a reader all of its connections, so a job that only restarts should find its seats still free.
CLOSE_UP_SECONDS = 30.0


class Seats:
    def __init__(self) -> None:
        self._by_reader: dict[str, int] = {}
        self._taken: set[int] = set()
        self._none_free_below = 1
        self._outside_since: dict[str, float] = {}  # those whose seat is past the number of readers

    def __len__(self) -> int:
        return len(self._by_reader)

    def seat(self, reader_id: str, claimed: int, now: float) -> int:
        """A new reader keeps the seat that it had from an earlier dispatcher, if that is free."""
        seat = self._by_reader.get(reader_id) or self._give(reader_id, claimed)
        if seat <= len(self):
            self._outside_since.pop(reader_id, None)
        elif now - self._outside_since.setdefault(reader_id, now) >= CLOSE_UP_SECONDS:
            self.release(reader_id)
            seat = self._give(reader_id, 0)
        return seat

    def release(self, reader_id: str) -> None:
        self._outside_since.pop(reader_id, None)
        if seat := self._by_reader.pop(reader_id, None):
            self._taken.remove(seat)
            self._none_free_below = min(self._none_free_below, seat)

    def _give(self, reader_id: str, seat: int) -> int:
        if not seat or seat in self._taken:
            while self._none_free_below in self._taken:
                self._none_free_below += 1
            seat = self._none_free_below
        self._by_reader[reader_id] = seat
        self._taken.add(seat)
        return seat
