"""Turns an address into a plain web request. fsspec finds the endpoint and the credentials, and signs.

A request through s3fs itself costs about as much processor time as decoding a photo, and hides the object's
size and version. A signed link serves for any range, so one for each shard does for thousands of rows.
"""

import base64
import os
import random
import re
import time
import urllib.request
from dataclasses import dataclass, field, replace
from typing import Any
from urllib.parse import quote, unquote, urlsplit

from .address import Address

# A link dies with the temporary keys or the token behind it, which the libraries renew 5 minutes or more
# before their end.
_SECONDS_IN_USE, _SECONDS_VALID = 120, 3600
_ADVICE = {
    "s3": " Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE, or for a public bucket"
    " FSSPEC_S3_ANON=true.",
    "gs": " Set GOOGLE_APPLICATION_CREDENTIALS, or for a public bucket FSSPEC_GS_TOKEN=anon.",
}


@dataclass(frozen=True, repr=False)
class Link:
    """All of it may be secret."""

    url: str
    headers: dict[str, str]
    proxy: str | None
    made: float = field(default_factory=time.time)


# Forked workers inherit the links, and so need no client of their own to start.
_links: dict[tuple[str, ...], Link] = {}
_regions: dict[str, str] = {}
# fsspec's clients don't work after a fork, so each process makes its own. The parent's stay in here, since
# to collect them would close connections that the parent still uses.
_file_systems: dict[tuple[int, str, str], Any] = {}


def link_to(address: Address, anew: bool = False, region: str | None = None) -> Link:
    """`anew` is for a link that was refused, and `region` is where the refusal said that the bucket is."""
    if region:
        _regions[address.host] = region
    key = str(address), address.login, address.query, repr(address.options)
    if anew or key not in _links or time.time() - _links[key].made > _SECONDS_IN_USE:
        try:
            _links[key] = _new_link(address)
        except ValueError:
            if anew or key not in _links:
                raise
            # The service that renews credentials may be away for a while, and the old link may still hold.
            _links[key] = replace(_links[key], made=time.time())
    return _links[key]


def _new_link(address: Address) -> Link:
    # The libraries draw their waits from this generator, which may be seeded for a row just now.
    state = random.getstate()
    try:
        url, headers = {"s3": _to_s3, "gs": _to_gs}.get(address.scheme, _to_web)(address)
    except ImportError as error:
        raise missing_extra(error) from None
    except Exception as error:  # Each source of credentials raises kinds of its own.
        cause = re.sub(r"//\S*@", "//", str(error).rstrip("."))  # An endpoint may have a password.
        raise ValueError(f"{address} can't be asked for: {cause}.{_ADVICE.get(address.scheme, '')}") from None
    finally:
        random.setstate(state)
    return Link(url, headers, _proxy_for(url))


def missing_extra(error: ImportError) -> ImportError:
    return ImportError(f"reading from a store needs the extra `store`: pip install s3fs gcsfs ({error})")


def _to_s3(address: Address) -> tuple[str, dict[str, str]]:
    import fsspec.config

    options = fsspec.config.conf.get("s3", {}) | address.options
    # For links, botocore would choose an older signature, which newer buckets refuse.
    options["config_kwargs"] = {"signature_version": "s3v4"} | options.get("config_kwargs", {})
    if region := _regions.get(address.host):
        options["client_kwargs"] = options.get("client_kwargs", {}) | {"region_name": region}
    store = _file_system("s3", options)
    url = store.sign(f"{address.host}/{address.path}", _SECONDS_VALID, **store.req_kw)
    return url, {"x-amz-request-payer": "requester"} if store.req_kw else {}


def _to_gs(address: Address) -> tuple[str, dict[str, str]]:
    # For its statistics, gcsfs would ask the metadata server what kind of machine this is.
    os.environ.setdefault("GCSFS_NO_TELEMETRY", "1")
    store = _file_system("gs", address.options)
    headers: dict[str, str] = {}
    store.credentials.apply(headers)
    url = store.url(f"{address.host}/{address.path}")
    if payer := store.requester_pays:
        url += f"&userProject={quote(payer if isinstance(payer, str) else store.project)}"
    return url, headers


def _to_web(address: Address) -> tuple[str, dict[str, str]]:
    if unknown := address.options.keys() - {"headers"}:
        raise ValueError(f"a web address takes only `headers` among its options, and not {min(unknown)!r}")
    headers = dict(_file_system(address.scheme, address.options).kwargs.get("headers", {}))
    if address.login:
        user, _, password = address.login.partition(":")
        headers["Authorization"] = (
            "Basic " + base64.b64encode(unquote(f"{user}:{password}").encode()).decode()
        )
    # What is escaped already stays as it is, since a signature covers the very spelling.
    target = quote(f"/{address.path}" + f"?{address.query}" * bool(address.query), safe="%/?:@!$&'()*+,;=")
    return f"{address.scheme}://{address.host}{target}", headers


def _file_system(scheme: str, options: dict[str, Any]) -> Any:
    import fsspec

    key = os.getpid(), scheme, repr(options)
    if key not in _file_systems:
        _file_systems[key] = fsspec.filesystem(scheme, skip_instance_cache=True, **options)
    return _file_systems[key]


def _proxy_for(url: str) -> str | None:
    """aiohttp can read the variables itself, but does so for each request, on a further thread."""
    parts = urlsplit(url)
    proxy = urllib.request.getproxies().get(parts.scheme)
    return None if not proxy or urllib.request.proxy_bypass(parts.netloc) else proxy
