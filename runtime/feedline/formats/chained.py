"""Formats in which each record's header says where the next one begins: tar and TFRecord."""

from abc import abstractmethod
from collections.abc import Iterator

from feedline.errors import DataError
from feedline.formats.files import File
from feedline.formats.framing import Format

_FIRST_LOOK_BACK_BYTES = 16 << 10
# A chain that begins at a stray header may have a partial first record, and a false start for its second.
_UNSURE_RECORDS = 2


class ChainedFormat(Format):
    def __init__(self, max_record_bytes: int, nested: bool) -> None:
        super().__init__(max_record_bytes)
        self.finds_records = not nested

    @abstractmethod
    def headers(self, data: bytes, offset: int) -> Iterator[int]:
        """The offsets of whatever has a header's checksum, in `data` that was read at `offset`."""

    def first_at(self, file: File, offset: int) -> int:
        """Follows the chain from a header some way back, so as not to read the file from its start.

        A long file of the same format inside a record can mislead this. The piece before finds that out.
        """
        back, failure = _FIRST_LOOK_BACK_BYTES, None
        while back < offset:
            stream, reached = self.open(file, offset - back), -1
            for header in self.headers(stream.read(back), offset - back):
                if header <= reached:
                    continue
                passed = 0
                try:
                    for reached, _, _ in self.records(file, header):
                        if reached >= offset:
                            break
                        passed += 1
                except DataError as error:
                    failure = error
                    continue
                if passed >= _UNSURE_RECORDS:
                    return reached if reached >= offset else file.size
                break
            if back > 3 * self.max_record_bytes:
                raise failure or DataError(f"{file.name} has no valid header near offset {offset}")
            back *= 4
        return next((start for start, _, _ in self.records(file) if start >= offset), file.size)

    def confirm_cut(self, file: File, offset: int, first: int) -> None:
        if self.first_at(file, offset) != first:
            raise DataError(
                f"{file.name} cannot be split at offset {offset}, where a record holds a file of the "
                "same format. Pass nested=True"
            )
