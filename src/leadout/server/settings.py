"""What an operator can set, and the limits that hold for every request."""

import ipaddress
import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from leadout.errors import LeadoutError
from leadout.loading.drafts import DraftChoice
from leadout.settings import BatchLimits, LoadSettings, Settings

MAX_BODY_BYTES = 32 * 2**20  # an agent's history keeps every screenshot that its tools took
MAX_NESTING = 64
# Parsing holds the GIL, and so delays every stream. Its time depends mostly on these two counts.
MAX_CONTAINERS = 2**16  # objects and arrays in a body
MAX_VALUES = 2**19
MAX_SCHEMA_CHARS = 2**17  # a response format, a regex, a grammar, or all enforced tools together
MAX_MESSAGES = 2048
MAX_TOOLS = 1024
MAX_N = 16
MAX_ANSWERS = 64  # prompts times n
MAX_STOPS = 16
MAX_STOP_CHARS = 256
MAX_TOP_LOGPROBS = 20
MAX_STORED_RESPONSES = 1000  # for previous_response_id, in memory
MAX_STORED_RESPONSE_BYTES = 64 * 2**20
KEEP_ALIVE_SECONDS = 5  # of silence in a stream, before something is sent to keep it open
PREFIX_STORE_MEGABYTES = 10_000
STALL_SECONDS = 60  # for a client to send its headers or its body, or to read more of a reply


@dataclass(frozen=True, kw_only=True)
class Access:
    """Who can reach the server.

    Parameters
    ----------
    host
        The address to listen on. 0.0.0.0 opens the server to the network.
    port
        0 takes a free one.
    api_key
        Clients must send this as a bearer token or as x-api-key. Or set LEADOUT_API_KEY, which
        ps does not show.
    allow_host
        A name by which clients may call a server with no key, besides localhost and addresses.
    allow_origin
        A site whose pages may call the server, such as http://localhost:3000.
    """

    host: str = "127.0.0.1"
    port: int = 8000
    api_key: str | None = field(default=None, repr=False)
    allow_host: tuple[str, ...] = ()
    allow_origin: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if not self.host:
            raise LeadoutError("--host is empty; give an address, such as 127.0.0.1")
        if not 0 <= self.port <= 65535:
            raise LeadoutError(f"--port must be from 0 to 65535, not {self.port}")
        key = self.api_key
        if key is not None and not (key and all("!" <= char <= "~" for char in key)):
            raise LeadoutError("the API key must be visible ASCII characters, and not empty")
        for name in self.allow_host:
            if not name or set(name) & set(":/*"):
                raise LeadoutError(f"--allow-host takes a bare name, not {name[:80]!r}")
        for origin in self.allow_origin:
            if not _is_origin(origin):
                raise LeadoutError(
                    f"--allow-origin takes SCHEME://HOST[:PORT], not {origin[:80]!r}"
                )

    @property
    def is_open(self) -> bool:
        """Whether other machines can call without a key."""
        try:
            is_local = ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            is_local = self.host == "localhost"
        return not is_local and self.api_key is None


@dataclass(frozen=True, kw_only=True)
class SamplingDefaults:
    """The sampling of a request that leaves these fields out.

    Parameters
    ----------
    temperature
        0 is greedy. By default 1, or what the publisher recommends for a chat that sets nothing.
    top_k
        Keep the k likeliest tokens. 0 keeps all.
    top_p
        Keep the fewest likeliest tokens that hold this share of the probability.
    min_p
        Drop tokens less likely than this share of the likeliest.
    repetition_penalty
        Above 1, discourages tokens that are in the prompt or the answer.
    presence_penalty
        Taken from the logit of each token that is in the answer.
    frequency_penalty
        The same, once for each time that it is there.
    """

    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None

    def __post_init__(self) -> None:
        Settings(**self.given)

    @property
    def given(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if value is not None}


@dataclass(frozen=True, kw_only=True)
class ServerSettings:
    """All that is needed to build the app. It can be pickled for a Ray replica."""

    model: str
    draft: DraftChoice = "auto"
    loading: LoadSettings = field(default_factory=LoadSettings)
    batch: BatchLimits = field(default_factory=BatchLimits)
    access: Access = field(default_factory=Access)
    name: str | None = None
    sampling: SamplingDefaults = field(default_factory=SamplingDefaults)
    max_tokens: int | None = None  # of an answer to a chat that sets no limit
    chat_template: str | None = None
    template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    thinking: bool = True  # False turns it off for requests that do not mention it
    max_queue: int = 256
    drain_seconds: float = 30
    strict_fields: bool = False
    prefix_store: Path | None = None
    prefix_store_size: int | None = None  # in megabytes

    def __post_init__(self) -> None:
        Settings(max_tokens=self.max_tokens)
        if not self.thinking and self.template_kwargs.get("enable_thinking"):
            raise LeadoutError("--no-thinking and enable_thinking disagree; give one")
        if self.max_queue < 0:
            raise LeadoutError(f"--max-queue must be 0 or more, not {self.max_queue}")
        if not 0 <= self.drain_seconds <= 86400:
            raise LeadoutError(f"--drain-seconds must be from 0 to 86400, not {self.drain_seconds}")
        if (size := self.prefix_store_size) is not None and self.prefix_store is None:
            raise LeadoutError("--prefix-store-size needs --prefix-store; name a folder")
        if size is not None and size < 1:
            raise LeadoutError(f"--prefix-store-size must be 1 megabyte or more, not {size}")

    @property
    def prompt_and_sampling_flags(self) -> dict[str, Any]:
        """Those that are set, of the flags that change what a request gets."""
        flags = {
            **self.sampling.given,
            "max_tokens": self.max_tokens,
            "chat_template": self.chat_template,
            "template_kwargs": {**self.template_kwargs} or None,
            "thinking": None if self.thinking else False,
        }
        return {name: value for name, value in flags.items() if value is not None}

    @property
    def served_name(self) -> str:
        """The model's name for clients. A local path is cut to its last part."""
        is_path = os.path.exists(self.model)  # noqa: PTH110 - Path's raises for too long a name
        return self.name or (Path(self.model).absolute().name if is_path else self.model)


def _is_origin(text: str) -> bool:
    try:
        parts = urlsplit(text)
    except ValueError:
        return False
    return bool(parts.netloc) and "*" not in text and text == f"{parts.scheme}://{parts.netloc}"
