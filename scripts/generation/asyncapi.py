"""The AsyncAPI file: each subject, who sends what on it, and what comes back."""

from importlib.metadata import version
from pathlib import Path
from string import Formatter
from typing import Any, NamedTuple, get_args

import yaml

from scripts.generation.schemas import MESSAGES, description_of
from toolbus_contracts import artifacts, credit, subjects
from toolbus_contracts.queries import Request
from toolbus_contracts.subjects import Peer


class Channel(NamedTuple):
    address: str
    description: str
    messages: list[str]
    # What may come to the reply address.
    answers: tuple[str, ...] = ()
    # From the side of an app or a worker.
    action: str = "send"


def _defined_in(*modules: str) -> list[str]:
    return [name for name, kind in MESSAGES.items() if kind.__module__.rpartition(".")[2] in modules]


_PEER = Peer("{role}", "{name}")
_REQUESTS = [kind.__name__ for kind in get_args(Request)]
_PAGES = [name for name in _defined_in("queries") if name not in _REQUESTS]
_PAGES += ["Erasure", "Scrubbing"]
_UPLOAD_STEPS = ["PutChunk", "FinishUpload"]
_STORE_REQUESTS = [name for name, kind in MESSAGES.items() if issubclass(kind, artifacts.ArtifactRequest)]

_PARAMETERS = {
    "app": "The app's name, from its credentials.",
    "role": "`app`, `approver`, `operator` or `worker`, as the credentials allow.",
    "name": "The name of the app, operator or worker. An approver has its app's name.",
    "worker": "The worker's name.",
    "instance": "The token that this copy of the worker chose at its start.",
    "tool": "The name of a tool or capability.",
    "type": "The event's type, such as `call.succeeded`. It takes two tokens of the subject.",
    "store": "The `store` of `UploadOpened`.",
    "tail": "One to four tokens that the sender chooses, each of 1 to 64 letters, digits, `_` or `-`.",
    "topic": "One or more tokens.",
}

CHANNELS = {
    "call": Channel(
        subjects.call("{app}"),
        "An app makes a call.",
        ["CallRequest"],
        ("CallResult", "Pending", "Progress", "Done", "Retry", "Rejected"),
    ),
    "request": Channel(
        subjects.request(_PEER),
        "An app, approver or operator acts on a call or reads the bus.",
        _REQUESTS,
        ("CallResult", "Pending", "Progress", "Done", "CallInput", "EventPage", *_PAGES, "Retry", "Rejected"),
    ),
    "credit": Channel(
        credit.subject(_PEER),
        "An app or a worker asks the executor before it sends a large message.",
        ["AskCredit"],
        ("Credit", "Rejected"),
    ),
    "events": Channel(
        "toolbus.events.{app}.{tool}.{type}",
        f"Each step of a call, at most once. A made-up tool name that cannot be in a subject is `{subjects.NO_TOOL}`.",
        ["Event"],
        action="receive",
    ),
    "work": Channel(
        subjects.work("{worker}"),
        "A worker speaks to the executor. Every message but a `Report` or `FlowReport` needs a reply address.",
        [
            "Hello",
            "Report",
            "Beat",
            "Goodbye",
            "Subscribe",
            "TakeEvents",
            "ReadTurns",
            "FlowReport",
            "ListFlowTools",
            "TakeInquiries",
            "Reconciled",
        ],
        ("Welcome", "Renewed", "Done", "EventBatch", "TurnPage", "FlowTools", "Inquiries", "Retry", "Rejected"),
    ),
    "register": Channel(
        subjects.register("{worker}", "{tool}"),
        "A worker announces a tool, or a model for a capability.",
        ["Register", "RegisterModel"],
        ("Done", "Retry", "Rejected"),
    ),
    "orders": Channel(
        subjects.orders("{worker}", "{instance}"),
        "The executor speaks to one copy of a worker. Never answer to the reply address.",
        ["Orders"],
        action="receive",
    ),
    "ownChildCall": Channel(
        subjects.own_child_call("{worker}"),
        "A flow calls a tool of its own worker.",
        ["ChildCall"],
        ("Guarded", "Retry", "Rejected"),
    ),
    "childCall": Channel(
        subjects.child_call("{worker}", "{tool}"),
        "A flow calls a tool that its worker's credentials grant.",
        ["ChildCall"],
        ("Guarded", "Retry", "Rejected"),
    ),
    "flowNews": Channel(
        subjects.flow_news("{worker}", "{instance}"),
        "What has been added to the logs of the flows that this copy ran last.",
        ["FlowNews"],
        action="receive",
    ),
    "presence": Channel(
        subjects.presence("{worker}"),
        "An empty message, which asks every copy for a full `Report`. Being subscribed shows that the worker is up.",
        [],
        action="receive",
    ),
    "listen": Channel(
        subjects.listen("{worker}", "{tool}"),
        f"A worker subscribes to a tool's events, takes them, or reads a call. `{subjects.ALL_TOOLS}` is every tool.",
        ["Subscribe", "TakeEvents", "FetchResult", "FetchInput"],
        ("Done", "EventBatch", "CallResult", "CallInput", "Retry", "Rejected"),
    ),
    "artifacts": Channel(
        artifacts.subject(_PEER),
        "Any copy of the artifact store. An upload starts here, with `OpenUpload`. A download is `DescribeArtifact`, "
        f"then one `ReadChunk` for each {artifacts.CHUNK_BYTES:,} bytes.",
        [name for name in _STORE_REQUESTS if name not in _UPLOAD_STEPS],
        ("UploadOpened", "ArtifactFound", "ArtifactPage", "Done", "Retry", "Rejected"),
    ),
    "upload": Channel(
        artifacts.subject(_PEER, "{store}"),
        "The copy of the artifact store that opened an upload takes its chunks and its end.",
        _UPLOAD_STEPS,
        ("ChunkStored", "ArtifactFound", "Retry", "Rejected"),
    ),
}


def document() -> dict[str, Any]:
    answers = list(dict.fromkeys(name for channel in CHANNELS.values() for name in channel.answers))
    without_operation = {
        "inbox": Channel(f"{_PEER.inbox}.{{tail}}", "Where answers come. No other reply address is answered.", answers),
        "core": Channel(
            "toolbus.core.{topic}",
            "Between the core actors. No other credentials reach it, and it may change in any release.",
            [
                *_defined_in("core", "policy"),
                "EraseArtifacts",
                "ScrubArtifacts",
                "ArtifactsErased",
                "Scrubbed",
                "LookupTurn",
                "Earlier",
            ],
        ),
    }
    return {
        "asyncapi": "3.0.0",
        "info": {
            "title": "toolbus",
            "version": version("toolbus"),
            "license": {"name": "Apache-2.0"},
            "description": Path(__file__).with_name("protocol.md").read_text("utf-8"),
        },
        "defaultContentType": "application/json",
        "channels": {name: _channel(channel) for name, channel in (CHANNELS | without_operation).items()},
        "operations": {name: _operation(name, channel) for name, channel in CHANNELS.items()},
        "components": {
            "messages": {
                name: {"name": name, "summary": description_of(kind), "payload": {"$ref": f"schemas/{name}.json"}}
                for name, kind in MESSAGES.items()
            }
        },
    }


def _channel(channel: Channel) -> dict[str, Any]:
    parameters = [field for _, field, _, _ in Formatter().parse(channel.address) if field]
    return {
        "address": channel.address,
        "description": channel.description,
        "parameters": {name: {"description": _PARAMETERS[name]} for name in parameters},
        "messages": {name: {"$ref": f"#/components/messages/{name}"} for name in channel.messages},
    }


def _operation(name: str, channel: Channel) -> dict[str, Any]:
    operation: dict[str, Any] = {"action": channel.action, "channel": {"$ref": f"#/channels/{name}"}}
    if channel.answers:
        operation["reply"] = {
            "channel": {"$ref": "#/channels/inbox"},
            "messages": [{"$ref": f"#/channels/inbox/messages/{answer}"} for answer in channel.answers],
        }
    return operation


class _Dumper(yaml.SafeDumper):
    def represent_str(self, data: str) -> yaml.ScalarNode:
        return self.represent_scalar("tag:yaml.org,2002:str", data, style="|" if "\n" in data else None)


_Dumper.add_representer(str, _Dumper.represent_str)


def as_text() -> str:
    body = yaml.dump(document(), Dumper=_Dumper, sort_keys=False, width=120, allow_unicode=True)
    return f"# Written by scripts/generate.\n{body}"
