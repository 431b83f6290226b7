"""The public surface as a set of one-line facts, so that an addition passes and a removal fails.

`python -m tests.released.surface` adds today's facts to the files in surface/. It drops none, and
adds only the library's names and the flags that occur in the docs' code. Read the diff, since a
common word can occur there by chance.
"""

import dataclasses
import inspect
import io
import json
import re
import tempfile
from contextlib import redirect_stdout
from pathlib import Path

import leadout
from leadout.cli import dispatch, main
from leadout.server.protocols.completions import bodies as schema
from leadout.settings import LoadSettings, Settings
from tests.released.golden_models import frozen_seed
from tests.support.serving import serving
from tests.support.tiny_models import write_llama

RECORDED = Path(__file__).with_name("surface")
ROOT = Path(__file__).parents[2]
# Users get the other classes from leadout, and never construct them.
CONSTRUCTED = ("Draft", "Noise")
# Only transformers passes the other arguments.
DOCUMENTED_ARGUMENTS = {"custom_generate": ("draft_length",)}
PUBLIC_DUNDERS = ("__call__", "__iter__", "__next__", "__bool__")
PLAIN = (bool, int, float, str, type(None))


def library(folder):
    for module in leadout, leadout.rules, leadout.theory:
        for name in module.__all__:
            yield f"{module.__name__}.{name}"
            value = getattr(module, name)
            if inspect.isclass(value):
                yield from _members(value)
            elif callable(value):
                yield from _arguments(name, value)
    yield from _arguments("the settings of load", LoadSettings)
    yield from _arguments("the settings of generate", Settings)


def _members(kind):
    name = kind.__name__
    yield from (f"{name} is a {base.__name__}" for base in kind.__mro__ if base is Exception)
    if name in CONSTRUCTED:
        yield from _arguments(name, kind)
    fields = dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ()
    for member in {*dir(kind), *(field.name for field in fields)} - {*dir(Exception)}:
        if not member.startswith("_") or member in PUBLIC_DUNDERS:
            yield f"{name}.{member}"
            if inspect.isfunction(method := getattr(kind, member, None)):
                yield from _arguments(f"{name}.{member}", method)


def _arguments(name, function):
    required, only = [], DOCUMENTED_ARGUMENTS.get(name)
    for position, argument in enumerate(inspect.signature(function).parameters.values()):
        if argument.name.startswith("_") or argument.name == "self":
            continue
        if only and argument.name not in only:
            continue
        if argument.kind in (argument.VAR_POSITIONAL, argument.VAR_KEYWORD):
            yield f"{name} takes {argument.kind.description} arguments"
            continue
        if argument.kind != argument.KEYWORD_ONLY:
            yield f"{name} takes {argument.name} at position {position}"
        if argument.default is argument.empty:
            required.append(argument.name)
        default = f"={argument.default!r}" if isinstance(argument.default, PLAIN) else ""
        yield f"{name} takes {argument.name}{default}"
    yield f"{name} requires only ({', '.join(required)})"


def flags(folder):
    commands = ["run", "chat", "batch", "verify", "serve", "bench", "plan", "models pull"]
    for command in (*commands, "train ngram", "train distill", "train head"):
        _, apps, _ = dispatch._app().parse_commands(command.split())
        required = []
        for argument in apps[-1].assemble_argument_collection(
            default_parameter=apps[0].default_parameter
        ):
            names = [name for name in argument.names if re.fullmatch(r"--?\w[\w-]*", name)]
            if argument.children or not argument.parse or not names:
                continue
            default = argument.field_info.default
            shown = f" (default {default!r})" if isinstance(default, PLAIN) else ""
            yield from (f"{command} {name}{shown}" for name in names)
            if argument.index is not None:
                yield f"{command} takes {names[0]} at position {argument.index}"
            if argument.required:
                required.append(names[0])
        yield f"{command} requires only ({', '.join(required)})"


def json_output(folder):
    """The report of `bench` and the rows of `batch` are stored formats, and pinned as such."""
    line = ["run", "Hello", "--json", "--logprobs", "1", "--max-tokens", "2", "--threads", "1"]
    with redirect_stdout(io.StringIO()) as out:
        main([*line, "--model", str(write_llama(folder, seed=frozen_seed()))])
    yield from json_paths(json.loads(out.getvalue()), "run --json")


def json_paths(value, path=""):
    """The path of every field, as in `choices[].message.role`."""
    if isinstance(value, list):
        for item in value:
            yield from json_paths(item, f"{path}[]")
    elif isinstance(value, dict):
        for name, item in value.items():
            yield f"{path}.{name}"
            # The keys of a text completion's top_logprobs are tokens, not fields.
            if not (name == "top_logprobs" and path.startswith("/v1/completions")):
                yield from json_paths(item, f"{path}.{name}")


def server(folder):
    yield from _request_fields("/v1/chat/completions request", schema.ChatBody)
    yield from _request_fields("/v1/completions request", schema.CompletionBody)
    common = {"max_tokens": 4, "temperature": 0, "stats": True, "trace": True}
    chat = {"messages": [{"role": "user", "content": "Hi"}], "logprobs": True, "top_logprobs": 1}
    bodies = {"/v1/chat/completions": chat, "/v1/completions": {"prompt": "Hi", "logprobs": 1}}
    model = write_llama(folder, seed=frozen_seed())
    with serving(model, "--name", "tiny") as served:
        for route in "/", "/health", "/metrics", "/v1/models", "/v1/models/tiny":
            reply = served.http.get(route)
            kind = reply.headers["content-type"].partition(";")[0]
            yield f"GET {route} gives {reply.status_code} {kind}"
            yield from json_paths(reply.json() if "json" in kind else None, f"{route} reply")
        for route, body in bodies.items():
            yield from json_paths(served.http.post(route, json=common | body).json(), route)
            streamed = common | body | {"stream": True, "stream_options": {"include_usage": True}}
            for event in re.findall(r"data: (\{.*)", served.http.post(route, json=streamed).text):
                yield from json_paths(json.loads(event), f"{route} event")
            refused = served.http.post(route, json=body | {"n": 0})
            yield from json_paths(refused.json(), f"{route} {refused.status_code}")
        metrics = served.http.get("/metrics").text
    for name, kind in re.findall(r"# TYPE (leadout_\w+) (\w+)", metrics):
        if not name.endswith("_created"):
            yield f"metric {name} is a {kind}"
    for name, label in re.findall(r"(leadout_\w+_total)\{(\w+)=", metrics):
        yield f"metric {name} has the label {label}"


def _request_fields(route, body):
    root = body.model_json_schema()

    def walk(node, path, within=()):
        if "$ref" in node:
            if node["$ref"] in within:  # a part may hold parts
                return
            within += (node["$ref"],)
            node = root["$defs"][node["$ref"].rpartition("/")[2]]
        for value in node.get("enum", [node["const"]] if "const" in node else []):
            yield f"{path} may be {json.dumps(value)}"
        for option in node.get("anyOf", []):
            yield from walk(option, path, within)
        if "items" in node:
            yield from walk(node["items"], f"{path}[]", within)
        for name, child in node.get("properties", {}).items():
            yield f"{path}.{name}"
            yield from walk(child, f"{path}.{name}", within)

    return walk(root, route)


PARTS = {part.__name__: part for part in (library, flags, json_output, server)}


def recorded(name):
    path = RECORDED / f"{name}.txt"
    return set(path.read_text("utf-8").splitlines()) if path.exists() else set()


def code_in_docs():
    pages = ROOT / "README.md", *ROOT.glob("docs/*.md")
    text = "".join(page.read_text("utf-8") for page in pages)
    return "\n".join(re.findall(r"(?s)```.*?```|`[^`]+`", text))


def is_documented(fact, code):
    """Whether the docs' `code` has the flag, or the member and the argument, that a fact names."""
    if flag := re.match(r"[a-z ]+?(?<! takes) (--[\w-]+)", fact):
        return re.search(rf"{flag[1]}(?![\w-])", code) is not None
    subject = re.match(r"(?:the settings of |\w+\.)*(\w+)(?: takes (?!variadic)(\w+))?", fact)
    names = set(subject.groups()) - {None, *PUBLIC_DUNDERS}
    return all(re.search(rf"\b{name}\b", code) for name in names)


if __name__ == "__main__":
    code = code_in_docs()
    for name, part in PARTS.items():
        with tempfile.TemporaryDirectory() as folder:
            today = {*part(Path(folder))}
        if part in (library, flags):
            today = {fact for fact in today if is_documented(fact, code)}
        facts = sorted(recorded(name) | today)
        (RECORDED / f"{name}.txt").write_text("\n".join(facts) + "\n", "utf-8")
