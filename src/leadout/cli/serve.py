"""`leadout serve`."""

import os
import select
import sys
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Group, Parameter

from leadout.cli.flags.framing import Framing, TemplateFlags
from leadout.cli.flags.options import (
    DEFAULT_LOADING,
    DEFAULT_MODEL,
    DraftFlag,
    LoadFlags,
    ModelFlag,
    resolve_draft,
)
from leadout.cli.output.terminal import note, typed_text
from leadout.errors import LeadoutError, missing_extra
from leadout.server.settings import Access, SamplingDefaults, ServerSettings
from leadout.settings import BatchLimits

KEY_VARIABLE = "LEADOUT_API_KEY"
DEFAULT_ACCESS, DEFAULT_BATCH, DEFAULT_SAMPLING = Access(), BatchLimits(), SamplingDefaults()
DEFAULTS_GROUP = Group("Defaults for requests", sort_key=3)

AccessFlags = Annotated[Access, Parameter(name="*", group=Group("Access", sort_key=1))]
BatchFlags = Annotated[BatchLimits, Parameter(name="*", group=Group("Batching", sort_key=4))]
SamplingFlags = Annotated[SamplingDefaults, Parameter(name="*", group=DEFAULTS_GROUP)]


def serve(
    *,
    name: str | None = None,
    chat_template: Path | None = None,
    max_queue: int = ServerSettings.max_queue,
    drain_seconds: float = ServerSettings.drain_seconds,
    strict_fields: bool = False,
    prefix_store: Path | None = None,
    prefix_store_size: int | None = None,
    replicas: int | None = None,
    ray_address: str | None = None,
    access: AccessFlags = DEFAULT_ACCESS,
    model: ModelFlag = DEFAULT_MODEL,
    draft: DraftFlag = "auto",
    loading: LoadFlags = DEFAULT_LOADING,
    sampling: SamplingFlags = DEFAULT_SAMPLING,
    max_tokens: Annotated[int | None, Parameter(group=DEFAULTS_GROUP)] = None,
    no_thinking: Annotated[bool, Parameter(group=DEFAULTS_GROUP)] = False,
    template_kwargs: Annotated[str | None, Parameter(group=DEFAULTS_GROUP)] = None,
    batch: BatchFlags = DEFAULT_BATCH,
) -> None:
    """Serve OpenAI's and Anthropic's APIs.

    Parameters
    ----------
    name
        The model's name in replies. By default its id, or the last part of its path.
    chat_template
        A file with a Jinja template, in place of the model's own.
    max_queue
        The most answers that may wait for a place in the batch. More get a 429.
    drain_seconds
        How long answers under way get to finish, after SIGTERM or Ctrl-C.
    strict_fields
        Refuse a request with an unknown field. By default the field is ignored, and logged once.
    prefix_store
        A folder that keeps prefixes across restarts. Users' text can be recovered from it.
    prefix_store_size
        The most megabytes in that folder, by default 10,000. The least recently used go first.
    replicas
        Run this many copies of the model, as Ray Serve replicas.
    ray_address
        The Ray cluster for the replicas, as HOST:PORT. By default, a new one on this machine.
    max_tokens
        The most tokens in the answer to a chat that sets no limit. By default, the context's rest.
    no_thinking
        Turn thinking off, unless a request asks for it.
    template_kwargs
        Variables for the chat template, as a JSON object. A request's own outrank them.
    """
    if not all(map(find_spec, ("fastapi", "uvicorn", "prometheus_client"))):
        raise missing_extra("leadout serve", "server")
    if ray_address is not None and replicas is None:
        raise LeadoutError("--ray-address needs --replicas; say how many to run")
    if access.api_key is None:
        access = replace(access, api_key=os.environ.get(KEY_VARIABLE))
    template = TemplateFlags(chat_template=chat_template, template_kwargs=template_kwargs)
    framing = Framing.from_flags(template)
    settings = ServerSettings(
        model=model,
        loading=loading,
        batch=batch,
        access=access,
        name=name and typed_text(name, "--name"),
        sampling=sampling,
        max_tokens=max_tokens,
        chat_template=framing.chat_template,
        template_kwargs=framing.template_kwargs or {},
        thinking=not no_thinking,
        max_queue=max_queue,
        drain_seconds=drain_seconds,
        strict_fields=strict_fields,
        prefix_store=prefix_store and prefix_store.absolute(),
        prefix_store_size=prefix_store_size,
    )
    if replicas is None:
        _serve_here(settings, draft)
    else:
        _serve_on_ray(settings, draft, replicas, ray_address)


def _serve_here(settings: ServerSettings, draft: str) -> None:
    from leadout.server import request_log
    from leadout.server.running import listen, run

    request_log.log.addFilter(_stderr_has_room)
    with listen(settings.access) as listener:
        app = _build(settings, draft)
        run(app, listener, settings.drain_seconds, partial(_announce, settings))


def _serve_on_ray(settings: ServerSettings, draft: str, replicas: int, address: str | None) -> None:
    from leadout.integrations.ray import check_cluster, portable_name, share_of_cores
    from leadout.server.replicas import serve_replicas

    check_cluster(replicas, "--replicas")
    threads = share_of_cores(settings.loading.threads, replicas, address)
    each = replace(
        settings,
        model=portable_name(settings.model),
        loading=replace(settings.loading, threads=threads),
    )
    serve_replicas(
        partial(_build, each, portable_name(draft)),
        replicas=replicas,
        host=settings.access.host,
        port=settings.access.port,
        threads=threads,
        address=address,
        ready=partial(_announce, settings),
        drain_seconds=settings.drain_seconds,
        max_requests=settings.batch.max_batch + settings.max_queue,
        device=settings.loading.device,
    )


def _build(settings: ServerSettings, draft: str) -> Any:
    """Runs in the serving process, so that a user's own drafter is never pickled."""
    from leadout.server.app import create_app

    return create_app(replace(settings, draft=resolve_draft(draft)))


def _stderr_has_room(record: object) -> bool:
    """Drops a log line if stderr is a full pipe, since writing to it would block the server."""
    try:
        return bool(select.select([], [sys.stderr], [], 0)[1])
    except (OSError, ValueError, TypeError):  # it is no file
        return True


def _announce(settings: ServerSettings, url: str) -> None:
    if settings.access.is_open:
        note("anyone who can reach this address can use the model; set --api-key", "yellow")
    note(f"serving {settings.served_name} at {url}", "bold")
