"""The /metrics endpoint, and the file through which Prometheus finds it. Nothing here ever stops training."""

import errno
import hashlib
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from urllib.parse import parse_qs
from wsgiref.simple_server import WSGIServer
from wsgiref.types import StartResponse, WSGIEnvironment

from prometheus_client import CollectorRegistry, make_wsgi_app, start_http_server

from ltc_scale.config.schema import MonitoringSettings
from ltc_scale.errors import note
from ltc_scale.metrics import RunFacts
from ltc_scale.metrics.prometheus_metrics import RunCollector, Vitals
from ltc_scale.runs.history import Record
from ltc_scale.storage import write_json

PORTS_TO_TRY = 64


class PrometheusSink:
    def __init__(self, facts: RunFacts, settings: MonitoringSettings, vitals: Callable[[], Vitals]) -> None:
        self.settings, self.collector = settings, RunCollector(facts, vitals)
        self.run_id = hashlib.sha256(bytes(Path(facts.run_dir).resolve())).hexdigest()[:16]
        self.scraped_at, self.ending_scraped = float("-inf"), threading.Event()
        self.server: WSGIServer | None = None
        self.target_file: Path | None = None
        registry = CollectorRegistry()
        registry.register(self.collector)  # type: ignore[arg-type]
        self.metrics_app = make_wsgi_app(registry)
        if settings.port is None:
            return
        try:
            self.server = _listen(settings.host, settings.port, registry)
        except (OSError, UnicodeError) as error:
            _warn(f"No metrics are served on {settings.host}: {error}. Check monitoring.host and monitoring.port.")
            return
        self.server.set_app(self._answer)
        self.address = _reachable_address(settings.host, self.server.server_port)
        print(f"metrics  http://{self.address}/metrics", flush=True)
        if settings.discovery:
            self._announce(settings.discovery.expanduser(), facts.run_dir)

    def write(self, record: Record) -> None:
        self.collector.note(record)

    def close(self, ending: str) -> None:
        """A job that failed leaves its address behind, as one that was killed does, so Prometheus shows it as down."""
        if self.server is None:
            return
        if ending != "failed":
            self.collector.state = ending
            if time.monotonic() - self.scraped_at < 2 * self.settings.linger:
                self.ending_scraped.wait(self.settings.linger)
            if self.target_file:
                with suppress(OSError):
                    self.target_file.unlink()
        self.server.shutdown()
        self.server.server_close()

    def _announce(self, folder: Path, run: str) -> None:
        """The file is named for the run, so a job that resumes it on another node takes its place."""
        self.target_file = folder / f"{self.run_id}.json"
        # `instance` would otherwise be the address, and every restart would begin new series.
        labels = {"run": run, "instance": self.run_id, "__param_run": self.run_id}
        try:
            folder.mkdir(parents=True, exist_ok=True)
            write_json(self.target_file, [{"targets": [self.address], "labels": labels}])
        except (OSError, UnicodeError) as error:
            _warn(f"Prometheus will not find this job: {error}. Set monitoring.discovery to a writable folder.")

    def _answer(self, request: WSGIEnvironment, start_response: StartResponse) -> Iterator[bytes]:
        # A dead job's address can pass to this one, whose figures must not show under the other's name.
        if parse_qs(request.get("QUERY_STRING", "")).get("run", [self.run_id]) != [self.run_id]:
            start_response("404 Not Found", [("Content-Type", "text/plain")])
            yield b"Another run has this address now.\n"
            return
        self.scraped_at, ended = time.monotonic(), self.collector.state != "training"
        yield from self.metrics_app(request, start_response)
        if ended:
            self.ending_scraped.set()


def _listen(host: str, first_port: int, registry: CollectorRegistry) -> WSGIServer:
    for port in range(first_port, min(first_port + PORTS_TO_TRY, 2**16)):
        try:
            return start_http_server(port, host, registry)[0]
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise
    raise OSError(f"ports {first_port} to {port} are busy")


def _reachable_address(host: str, port: int) -> str:
    if host in ("0.0.0.0", "::"):
        host = socket.gethostname()
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def _warn(message: str) -> None:
    note(f"Warning: {message} Training goes on.")
