"""Where Redis is, read from the settings once for redis-py and for Celery."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import parse_qs, quote, unquote, urlsplit

from tokenspool_shared.errors import StartError
from tokenspool_shared.settings.store import StoreSettings


@dataclass(frozen=True)
class Address:
    scheme: str
    hosts: list[tuple[str, int]]
    socket_path: str | None
    db: int
    username: str | None
    password: str | None = field(repr=False)
    # redis-py's `ssl_*` arguments; empty without TLS.
    tls: dict[str, Any]
    sentinel_master: str
    sentinel_password: str | None = field(repr=False)

    @classmethod
    def of(cls, settings: StoreSettings) -> "Address":
        try:
            address = cls._parse(settings)
        except ValueError as error:
            raise StartError(
                "redis_url is malformed. Write redis://:PASSWORD@HOST:PORT/DB, with the password percent-encoded."
            ) from error
        for name in ("ssl_ca_certs", "ssl_certfile", "ssl_keyfile"):
            if (path := address.tls.get(name)) and not Path(path).is_file():
                raise StartError(f"There is no file {path!r} for TLS. Check redis_ca_file and redis_url.")
        return address

    @classmethod
    def _parse(cls, settings: StoreSettings) -> "Address":
        url = urlsplit(settings.redis_url)
        query = {name: values[-1] for name, values in parse_qs(url.query).items()}
        unix = url.scheme == "unix"
        default_port = 26379 if url.scheme == "sentinel" else 6379
        places = [] if unix else [urlsplit(f"//{place}") for place in url.netloc.rpartition("@")[2].split(",")]
        tls: dict[str, Any] = {}
        if url.scheme == "rediss" or (url.scheme == "sentinel" and settings.sentinel_tls):
            tls = {"ssl_cert_reqs": "required", "ssl_ca_certs": settings.redis_ca_file}
            tls |= {name: query[name] for name in (*tls, "ssl_certfile", "ssl_keyfile") if name in query}
            tls["ssl_check_hostname"] = tls["ssl_cert_reqs"] != "none"
        given, sentinel = settings.redis_password, settings.sentinel_password
        return cls(
            scheme=url.scheme,
            hosts=[(place.hostname or "127.0.0.1", place.port or default_port) for place in places],
            socket_path=unquote(url.path) if unix else None,
            db=int(query.get("db") or (not unix and url.path.strip("/")) or 0),
            username=unquote(url.username or "") or None,
            password=unquote(url.password or "") or (given.get_secret_value() if given else None),
            tls=tls,
            sentinel_master=settings.sentinel_master,
            sentinel_password=sentinel.get_secret_value() if sentinel else None,
        )

    def __str__(self) -> str:
        return self.socket_path or ",".join(self._places())

    def _places(self) -> list[str]:
        return [f"[{host}]:{port}" if ":" in host else f"{host}:{port}" for host, port in self.hosts]

    def sentinel_options(self, timeout: float) -> dict[str, Any]:
        tls = {"ssl": True, **self.tls} if self.tls else {}
        return {"password": self.sentinel_password, "socket_timeout": timeout, "socket_connect_timeout": timeout, **tls}

    def broker_url(self) -> str:
        """The address as kombu writes it."""
        login = f"{quote(self.username or '', safe='')}:{quote(self.password, safe='')}@" if self.password else ""
        if self.socket_path:
            return f"redis+socket://{login}{self.socket_path}?virtual_host={self.db}"
        return ";".join(f"{self.scheme}://{login}{place}/{self.db}" for place in self._places())
