"""Where a CSV file's rows and cells end.

Python's `csv` cannot tell the offset of a row, and has one limit on a cell's size for the whole process.
"""

import re
from collections.abc import Iterator

from feedline.errors import BadRecordError
from feedline.formats.framing import Raw

_ADVICE = "If quotes are plain text, pass quote=None"


class Dialect:
    def __init__(self, delimiter: str, quote: str | None) -> None:
        self.delimiter = delimiter
        self._quote = quote
        self._filler = f"{delimiter} \t\r\n".encode()
        if quote:
            d, q = re.escape(delimiter), re.escape(quote)
            pad = "" if delimiter == " " else " *+"
            inside = f"(?:[^{q}]++|{q}{q})*+"
            self._cell = re.compile(f"(?:{pad}{q}({inside}){q}{pad}|(?!{pad}{q})([^{d}]*+))({d}|\\Z)")
            self._ends_in_quotes = re.compile(
                f"(?:(?:{pad}{q}{inside}{q}|(?!{pad}{q}))[^{d}]*+{d})*+{pad}{q}{inside}\\Z".encode()
            )

    def rows(self, lines: Iterator[Raw], max_bytes: int) -> Iterator[Raw]:
        """Join the lines that quotes hold together, and leave out rows with nothing in any cell."""
        quote = self._quote.encode() if self._quote else None
        for raw in lines:
            if quote and quote in raw[2] and self._ends_in_quotes.match(raw[2]):
                parts, size = [raw[2]], len(raw[2])
                for _, _, line in lines:
                    parts.append(line)
                    size += len(line)
                    if size > max_bytes:
                        raise OpenQuoteError(raw, f"within max_record_bytes={max_bytes}")
                    if not self._ends_in_quotes.match(quote + line):
                        break
                else:
                    raise OpenQuoteError(raw, "before the end of the file, which may be truncated")
                yield raw[0], raw[1], b"".join(parts)
            elif raw[2].strip(self._filler):
                yield raw

    def cells(self, row: str) -> list[str]:
        row = row.rstrip("\r\n")
        if not self._quote or self._quote not in row:
            return row.split(self.delimiter)
        cells, position = list[str](), 0
        while match := self._cell.match(row, position):
            quoted, bare, delimiter = match.groups()
            cells.append(bare if quoted is None else quoted.replace(2 * self._quote, self._quote))
            if not delimiter:
                return cells
            position = match.end()
        raise BadRecordError(f"cell {len(cells) + 1} goes on after its closing quote. {_ADVICE}")


class OpenQuoteError(Exception):
    def __init__(self, raw: Raw, until: str) -> None:
        super().__init__(f"a quote is not closed {until}. {_ADVICE}")
        self.line = raw[1]
