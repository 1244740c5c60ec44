"""From what a user names as a source or target to a path, local or remote."""

import hashlib
import os
import posixpath
import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, TypeAlias

from chunkflow.base.errors import MissingPackageError, SourceError, UsageError
from chunkflow.base.hints import deferred
from chunkflow.base.sizes import parse_size
from chunkflow.io.paths import AnyPath
from chunkflow.io.remote.disk_cache import DiskCache
from chunkflow.io.remote.paths import RemotePath
from chunkflow.io.remote.redaction import without_credentials

if TYPE_CHECKING:
    from zarr.abc.store import Store
    from zarr.storage import FsspecStore

    from chunkflow.io.remote.filesystems import FileSystem
else:
    Store = deferred("zarr.abc.store:Store")

Location: TypeAlias = str | os.PathLike[str] | Store | RemotePath
StorageOptions = Mapping[str, Any] | None

DEFAULT_CACHE_SIZE = "10GiB"
_PROTOCOL = re.compile(r"([A-Za-z][A-Za-z0-9+.-]+)(://|::.*://)")
_SITE_OPTIONS = (
    "endpoint_url",
    "account_name",
    "account_host",
    "connection_string",
    "host",
    "port",
)
_PACKAGES = {
    **dict.fromkeys(("s3", "s3a"), "s3fs"),
    **dict.fromkeys(("gs", "gcs"), "gcsfs"),
    **dict.fromkeys(("az", "abfs", "abfss"), "adlfs"),
    **dict.fromkeys(("http", "https"), "aiohttp"),
    "hf": "huggingface_hub",
}


@dataclass(frozen=True)
class AccessOptions:
    """How a job reaches its sources and targets."""

    options: Mapping[str, Any] = field(default_factory=dict, repr=False)
    cache: DiskCache | None = None
    allows_outside: bool = False
    """Whether an HDF5 file may draw on files outside its folder."""

    @classmethod
    def of(
        cls,
        options: StorageOptions,
        cache_dir: str | os.PathLike[str] | None = None,
        cache_size: int | str = DEFAULT_CACHE_SIZE,
        *,
        allow_outside: bool = False,
    ) -> Self:
        if options is not None and not isinstance(options, Mapping):
            raise UsageError(f"storage_options must be a dict, not a {type(options).__name__}.")
        if not isinstance(allow_outside, bool):
            raise UsageError(f"allow_outside must be True or False, not {allow_outside!r}.")
        limit = parse_size(cache_size, "cache_size")
        if cache_dir is None:
            return cls(options or {}, None, allow_outside)
        if not isinstance(folder := cls().locate(cache_dir), Path):
            raise UsageError(f"cache_dir must be a folder on this machine, not {folder}.")
        return cls(options or {}, DiskCache(folder, limit), allow_outside)

    def locate(self, location: object) -> AnyPath:
        if isinstance(location, RemotePath):  # the target of a report
            path: AnyPath = location
        elif isinstance(location, str) and (match := _PROTOCOL.match(location)):
            path = self._from_url(location, match[1].lower())
        elif "zarr" in sys.modules and isinstance(location, sys.modules["zarr.abc.store"].Store):
            path = _from_store(location)
        else:
            path = _local_path(location)
        return replace(path, cache=self.cache) if isinstance(path, RemotePath) else path

    def _from_url(self, url: str, protocol: str) -> AnyPath:
        from chunkflow.io.remote.filesystems import FileSystem

        url = protocol + url[len(protocol) :]
        kind, package = _file_system(protocol), _PACKAGES.get(protocol)
        if package == "aiohttp":
            from chunkflow.io.remote.http import WebServer

            server = WebServer(url, self._options_for(protocol))
            return RemotePath(server, f"{protocol}://", server.key, _hashed(server.unsigned_query))
        if "::" in url and package:
            raise SourceError(f"fsspec cannot name {without_credentials(url)}, as it has '::'.")
        if "::" in url:
            return _chained(url, FileSystem(url, kind, self.options))
        if protocol in ("file", "local"):
            return _local_path(kind._strip_protocol(url))
        key, options = _checked_key(kind._strip_protocol(url), url), self._options_for(protocol)
        service = _service_for(package, key) or FileSystem
        # Some file systems have a host before their paths.
        before = without_credentials(url).rstrip("/").removesuffix(key)
        if "://" not in before or key not in url or key in before:
            before = f"{protocol}://"
        given = {
            **kind._get_kwargs_from_urls(url),
            **options,
            **(options.get("client_kwargs") or {}),
        }
        site = _hashed(package or protocol, *(given.get(name) for name in _SITE_OPTIONS))
        return RemotePath(service(url, kind, options), before, key, site)

    def _options_for(self, protocol: str) -> Mapping[str, Any]:
        """As for fsspec's chained URLs, options may be given for each protocol by its name."""
        from fsspec import available_protocols

        known = available_protocols()
        if not all(n in known and isinstance(v, Mapping) for n, v in self.options.items()):
            return self.options
        family = _PACKAGES.get(protocol, protocol)
        found = (v for n, v in self.options.items() if _PACKAGES.get(n, n) == family)
        return next(found, {})


def _service_for(package: str | None, key: str) -> "type[FileSystem] | None":
    """Each is imported only for a URL that needs it."""
    match package:
        case "s3fs":
            from chunkflow.io.remote.s3 import S3

            return S3
        case "gcsfs":
            from chunkflow.io.remote.gcs import GoogleCloud

            return GoogleCloud
        case "adlfs":
            from chunkflow.io.remote.azure import Azure

            return Azure
        case "huggingface_hub" if not key.startswith("buckets/"):  # those are no repositories
            from chunkflow.io.remote.hub import Hub

            return Hub
    return None


def _checked_key(key: str, url: str) -> str:
    """Services differ in what they make of "//" and "..", and no guard could rely on either."""
    if not (key := key.rstrip("/")):
        raise SourceError(f"{without_credentials(url)} names nothing. Name a file or store.")
    if posixpath.normpath(key) != key:
        raise SourceError(
            f"{without_credentials(url)} has '//', '.' or '..' in its path. Write it as "
            f"{posixpath.normpath(key)}."
        )
    return key


def _hashed(*facts: object) -> str:
    return hashlib.sha256(repr(facts).encode(errors="surrogatepass")).hexdigest()[:16]


def _file_system(protocol: str) -> Any:
    from fsspec import get_filesystem_class

    try:
        return get_filesystem_class(protocol)
    except ImportError as error:
        if package := _PACKAGES.get(protocol):
            raise MissingPackageError(
                f"{protocol}:// needs {package}, which is not installed. "
                f"Run `pip install {package}`."
            ) from None
        raise MissingPackageError(f"{protocol}:// needs another package. {error}") from None
    except ValueError:
        raise SourceError(
            f"fsspec knows no protocol {protocol}://. Use one such as s3, gs, az or https."
        ) from None


def _chained(url: str, service: Any) -> RemotePath:
    """Locate a URL like zip://data.h5::s3://bucket/all.zip, or simplecache::s3://bucket/data.h5."""
    links = url.split("::")
    number = next(number for number, link in enumerate(links) if "://" in link)
    protocol = links[number].partition("://")[0]
    key = _file_system(protocol)._strip_protocol(links[number]).rstrip("/")
    if "://" in key:
        raise SourceError(f"{protocol}:// is read as it is. Leave out {links[0]}::.")
    after = "".join(
        f"::{without_credentials(link).partition('?')[0]}" for link in links[number + 1 :]
    )
    return RemotePath(
        service,
        "::".join([*links[:number], f"{protocol}://"]),
        key,
        _hashed(links[number + 1 :]),
        after,
    )


def _from_store(store: "Store") -> AnyPath:
    from zarr.storage import FsspecStore, LocalStore, ZipStore

    from chunkflow.io.remote.stores import StoreService, innermost

    if type(store) is LocalStore:
        return _local_path(store.root)
    if type(store) is FsspecStore and (path := _as_url(store)):
        return path
    inner = innermost(store)
    if isinstance(inner, ZipStore) and not inner.read_only:
        raise UsageError(
            f"{inner} is open for writing. To read it, close it and open it with mode='r'. To "
            "make one, convert into a folder and zip that."
        )
    shown = inner.fs.unstrip_protocol(inner.path) if isinstance(inner, FsspecStore) else str(inner)
    name = without_credentials(" ".join(shown.splitlines())).rstrip("/")
    return RemotePath(StoreService(store), name, "", _hashed(shown))


def _as_url(store: "FsspecStore") -> AnyPath | None:
    """That of a known service is faster, and the guards can see around it."""
    url, own = (
        store.fs.unstrip_protocol(store.path),
        ("asynchronous", "loop", "skip_instance_cache"),
    )
    protocol = url.partition("://")[0]
    if (
        protocol not in _PACKAGES
        or type(store.fs) is not _file_system(protocol)
        or store.fs.storage_args
    ):
        return None
    options = {name: value for name, value in store.fs.storage_options.items() if name not in own}
    path = AccessOptions({protocol: options})._from_url(url, protocol)
    assert isinstance(path, RemotePath)
    path.service.can_write &= not store.read_only
    return path


def _local_path(location: object) -> Path:
    """Return the absolute path that a user means. A symbolic link at its end is left as it is."""
    if not isinstance(location, str | os.PathLike):
        raise SourceError(
            f"Expected the path or URL of a file or store, not a {type(location).__name__}."
        )
    if not str(location) or "\0" in str(location):
        raise SourceError(f"{location!r} is not a path. Name a file or store.")
    if "://" in str(location):
        raise SourceError(
            f"{without_credentials(str(location))!r} is no URL. Begin with its protocol, as in "
            "s3://bucket/data.h5."
        )
    path = Path(location)
    path = path if os.path.lexists(path) else Path(os.path.expanduser(path))  # noqa: PTH111
    return path.parent.resolve() / path.name if path.is_symlink() else path.resolve()
