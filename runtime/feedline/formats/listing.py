"""From paths, folders, globs, brace ranges and URLs to files, in an order that is the same everywhere."""

import glob
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from feedline.errors import ConfigError
from feedline.formats.files import File, LocalFile, RemoteFile, map_in_threads, remote_info
from feedline.pipeline.transient import with_retries

Paths = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]
StorageOptions = Mapping[str, Any] | None

MAX_BRACE_NAMES = 1_000_000

_BRACES = re.compile(r"\{(?:(\d{1,18})\.\.(\d{1,18})|([^{}]*,[^{}]*))\}")
_WILDCARD = re.compile(r"[*?\[]")
_URL = re.compile(r"[a-zA-Z][\w+.-]*(://|::)")
_WEB = ("http://", "https://")
# What editors, archivers, Spark and Hadoop leave beside the data.
_STRAY = re.compile(r"(^|/)(\.[^/]*|__MACOSX|@eaDir|_temporary|_delta_log)(/|$)|(^|/)_(SUCCESS|\w*metadata)$")


class Found(NamedTuple):
    files: list[File]
    folder: str | None = None
    """If the path named a folder: how the names of its files begin."""


def list_files(paths: Paths, wanted: re.Pattern[str], storage_options: StorageOptions) -> list[File]:
    """`wanted` picks, by name, among the files of a folder."""
    return [file for found in find(paths, wanted, storage_options) for file in found.files]


def find(paths: Paths, wanted: re.Pattern[str], storage_options: StorageOptions) -> list[Found]:
    patterns = [pattern for path in _as_strings(paths) for pattern in expand_braces(path)]

    def look_up(pattern: str) -> Found:
        store = _Remote(pattern, storage_options or {}) if _URL.match(pattern) else _Disk(pattern, wanted)
        return with_retries(lambda: _look_up(store, wanted))

    is_remote = any(map(_URL.match, patterns))
    results = map_in_threads(look_up, patterns) if is_remote else list(map(look_up, patterns))
    names = Counter(file.name for found in results for file in found.files)
    name, count = names.most_common(1)[0]
    if count > 1:
        raise ConfigError(f"{name} is listed {count} times, so its records would be too")
    return results


def expand_braces(pattern: str) -> list[str]:
    """`{08..10}` and `{a,b}`, as a shell expands them."""
    if not _BRACES.search(pattern) or os.path.exists(pattern):
        return [pattern]
    names, end = [""], 0
    for match in _BRACES.finditer(pattern):
        first, last, listed = match.groups()
        count = listed.count(",") + 1 if listed else abs(int(last) - int(first)) + 1
        if len(names) * count > MAX_BRACE_NAMES:
            raise ConfigError(f"{pattern} stands for more than {MAX_BRACE_NAMES} names")
        choices = listed.split(",") if listed else _numbers(first, last)
        names = [name + pattern[end : match.start()] + choice for name in names for choice in choices]
        end = match.end()
    return [name + pattern[end:] for name in names]


def _numbers(first: str, last: str) -> list[str]:
    is_padded = any(len(end) > 1 and end.startswith("0") for end in (first, last))
    width = max(len(first), len(last)) if is_padded else 0
    step = 1 if int(first) <= int(last) else -1
    return [str(number).zfill(width) for number in range(int(first), int(last) + step, step)]


def _as_strings(paths: Paths) -> list[str]:
    is_several = isinstance(paths, Iterable) and not isinstance(paths, str | bytes | Mapping)
    listed: list[Any] = list(paths) if is_several else [paths]  # type: ignore[arg-type]
    for path in listed:
        if not isinstance(path, str | os.PathLike) or path == "":
            raise ConfigError(f"a reader takes a path, a glob, a URL or a list of them, not {path!r}")
    if not listed:
        raise ConfigError("the list of paths is empty")
    strings = [os.fspath(path).removeprefix("file://") for path in listed]
    return sorted(strings) if isinstance(paths, set | frozenset) else strings


def _look_up(store: "_Disk | _Remote", wanted: re.Pattern[str]) -> Found:
    itself = store.itself()
    if isinstance(itself, File):
        return Found([itself])
    if itself is not None:
        files = _visible(store.walk(), len(itself))
        chosen = [file for file in files if wanted.search(file.name.rpartition("/")[2])]
        if not chosen:
            others = f", only others such as {files[0].name}; name them with a glob" if files else ""
            raise ConfigError(f"the folder {store.name} holds no file of this format{others}")
        return Found(chosen, itself)
    wildcard = _WILDCARD.search(store.name)
    if not wildcard:
        raise ConfigError(f"there is no file or folder {store.name}")
    if files := _visible(store.glob(), store.name.rfind("/", 0, wildcard.start()) + 1):
        return Found(files)
    raise ConfigError(f"no file matches {store.name}")


def _visible(files: Iterable[File], start: int) -> list[File]:
    """Only the part of a name that the user did not spell out can hide it."""
    return sorted(
        (file for file in files if not _STRAY.search(file.name[start:])), key=lambda file: file.name
    )


class _Disk:
    def __init__(self, pattern: str, wanted: re.Pattern[str]) -> None:
        self._wanted = wanted
        self._pattern = os.path.expanduser(pattern)
        self.name = os.path.abspath(self._pattern)

    def itself(self) -> File | str | None:
        """The file of this very name, or how the names in this folder begin, or None."""
        if os.path.isdir(self.name):
            return os.path.join(self.name, "")
        if os.path.exists(self.name) and not os.path.isfile(self.name):
            raise ConfigError(f"{self.name} is a pipe or a device, which cannot be read again; use fl.stream")
        return LocalFile(self.name) if os.path.exists(self.name) else None

    def walk(self, folder: str | None = None, above: tuple[str, ...] = ()) -> Iterator[File]:
        folder = folder or self.name
        real = os.path.realpath(folder)
        if real in above:
            return
        with os.scandir(folder) as scan:
            entries = [entry for entry in scan if not _STRAY.search(entry.name)]
        for entry in entries:
            if entry.is_dir():
                yield from self.walk(entry.path, (*above, real))
            elif entry.is_file() or self._wanted.search(entry.name):
                yield from _if_regular(entry.path)

    def glob(self) -> Iterator[File]:
        for path in glob.glob(self._pattern, recursive=True):
            yield from _if_regular(os.path.abspath(path))


def _if_regular(path: str) -> Iterator[File]:
    if os.path.isfile(path):
        yield LocalFile(path)
    elif not os.path.exists(path):
        raise ConfigError(f"{path} is a link to a file that is not there")


class _Remote:
    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        import fsspec

        protocol = re.split("://|::", url)[0]
        self._is_web = url.startswith(_WEB)
        self._prefix = "" if self._is_web else f"{protocol}://"
        try:
            self._filesystem, self._path = fsspec.core.url_to_fs(url, **options)
        except (ImportError, ValueError) as error:
            advice = ". In Feedline's checkout, run: pip install '.[s3]'" if protocol == "s3" else ""
            raise ConfigError(f"{protocol}:// cannot be opened: {error}{advice}") from error
        self.name = self._name(self._path)

    def itself(self) -> File | str | None:
        self._filesystem.invalidate_cache(self._path)
        if "*" in self.name or not (info := remote_info(self._filesystem, self._path)):
            return None
        return self.name.rstrip("/") + "/" if info["type"] == "directory" else self._file(self._path, info)

    def walk(self) -> list[File]:
        return self._files(self._filesystem.find(self._path, detail=True))

    def glob(self) -> list[File]:
        self._filesystem.invalidate_cache()
        return self._files(self._filesystem.glob(self._path, detail=True))

    def _files(self, infos: Mapping[str, Mapping[str, Any]]) -> list[File]:
        return [
            self._file(path, self._filesystem.info(path) if info.get("size") is None else info)
            for path, info in infos.items()
            if info["type"] == "file" and not path.endswith("/")
        ]

    def _file(self, path: str, info: Mapping[str, Any]) -> File:
        if info.get("size") is None:
            raise ConfigError(f"the server does not tell the size of {self._name(path)}")
        return RemoteFile(self._name(path), self._filesystem, path, info)

    def _name(self, path: str) -> str:
        """Without a web address's password and signature, since names reach logs and fingerprints."""
        return re.sub(r"(?<=://)[^/]*@|\?.*", "", path) if self._is_web else self._prefix + path
