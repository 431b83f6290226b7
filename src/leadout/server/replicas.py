"""The server's app as Ray Serve replicas, behind Ray's proxy on the head node."""

import logging
import signal
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from leadout.errors import LeadoutError
from leadout.integrations.ray import (
    check_cluster,
    last_line,
    ray_cluster,
    share_of_cores,
    worker_needs,
)

APPLICATION = "leadout"
# Ray's limit is this far above a replica's own, so that a full queue gets our 429 and not Ray's.
SPARE_REQUESTS = 64


def serve_replicas(
    build: Callable[[], Any],
    *,
    replicas: int,
    host: str,
    port: int,
    threads: int | None,
    address: str | None,
    ready: Callable[[str], None],
    drain_seconds: float,
    max_requests: int,
    device: str | None,
) -> None:
    """Each replica calls `build` for its ASGI app. Returns after SIGTERM or Ctrl-C, and a drain."""
    check_cluster(replicas, "--replicas")
    needs = worker_needs(share_of_cores(threads, replicas, address), device)
    if address is None or port == 0:
        port = _free_port(host, port)
    with ray_cluster(address, replicas, needs):
        import ray
        from ray import serve

        logging.getLogger("ray.serve").disabled = True
        if serve.status().proxies:  # a running proxy would ignore our host and port
            raise LeadoutError(
                "Ray Serve already runs on this cluster; end it with `serve shutdown`, "
                "or use another cluster"
            )
        deployment = serve.deployment(
            name=APPLICATION,
            num_replicas=replicas,
            ray_actor_options=needs,
            max_ongoing_requests=max_requests + SPARE_REQUESTS,
            max_queued_requests=max_requests,
            max_constructor_retry_count=1,
            graceful_shutdown_timeout_s=drain_seconds,
            graceful_shutdown_wait_loop_s=0.2,
        )(serve.ingress(lambda: build())())  # Ray refuses a functools.partial here
        on_sigterm = signal.signal(signal.SIGTERM, signal.default_int_handler)
        try:
            logs = {"enable_access_log": False}
            serve.start("HeadOnly", {"host": host, "port": port}, logging_config=logs)
            serve.run(deployment.bind(), name=APPLICATION, logging_config=logs)
            with suppress(KeyboardInterrupt):
                ready(f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}")
                threading.Event().wait()
            _drain()
        except (RuntimeError, TimeoutError, ray.exceptions.RayError) as error:
            cause = last_line(error).removeprefix(f"{LeadoutError.__module__}.LeadoutError: ")
            raise LeadoutError(f"the replicas failed: {cause}") from error
        finally:
            signal.signal(signal.SIGTERM, on_sigterm)
            serve.shutdown()


def _drain() -> None:
    """Wait for the answers in progress before stopping the proxy. Ray waits only a minute."""
    from ray import serve

    serve.delete(APPLICATION, _blocking=False)
    while APPLICATION in serve.status().applications:
        time.sleep(0.1)


def _free_port(host: str, port: int) -> int:
    """Ray's proxy cannot report the port that it took, and it would share one that is in use."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        with socket.create_server((host, port), family=family) as probe:
            return int(probe.getsockname()[1])
    except OSError as error:
        raise LeadoutError(
            f"cannot listen on {host}:{port}: {error.strerror}; choose another --host or --port"
        ) from None
