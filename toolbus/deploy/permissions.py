"""The subjects that each user may publish and subscribe to.

The server's own replies ignore these lists: it sends them to any reply address. So no user but the core may publish
where the server answers (`$JS.>`, `$SYS.>` or a stream's subject), and none gets `allow_responses` or `_INBOX`.
"""

from typing import NamedTuple

from toolbus.deploy.plan import ANY, User
from toolbus_contracts import subjects
from toolbus_contracts.subjects import Peer


class Permissions(NamedTuple):
    publish: list[str]
    subscribe: list[str]


def permissions(user: User) -> Permissions:
    if user.kind in ("core", "system"):
        return Permissions([">"], [">"])
    publish: list[str] = []
    subscribe: list[str] = []
    peers: list[Peer] = []
    if user.app:
        peers.append(Peer("app", user.app))
        if user.approver:
            peers.append(Peer("approver", user.app))
        subscribe.append(f"toolbus.events.{user.app}.>")
    if user.approves:
        peers.append(Peer("approver", f"{user.name}@{user.approves}"))
    if user.operator:
        peers.append(Peer("operator", user.operator))
        subscribe.append("toolbus.events.>")
    publish += [f"{peer.prefix}.>" for peer in peers]
    subscribe += [f"{peer.inbox}.>" for peer in peers]
    if user.worker:
        worker = Peer("worker", user.worker)
        heard = [ANY] if ANY in user.tools + user.events else list(dict.fromkeys(user.tools + user.events))
        publish.append(f"{worker.prefix}.*")
        publish += [subjects.register(user.worker, tool) for tool in user.tools]
        publish += [subjects.listen(user.worker, tool) for tool in heard]
        publish += [subjects.child_call(user.worker, tool) for tool in user.calls]
        subscribe.append(f"{worker.inbox}.>")
        subscribe += [f"toolbus.events.*.{tool}.>" for tool in heard]
        if user.kind == "bridge":
            publish += [subjects.register(user.worker, tool) for tool in subjects.chat_tools(user.worker)]
        if user.kind == "bridge" or user.worker == ANY:
            publish.append(f"{subjects.bridge(user.worker)}.>")
            subscribe.append(f"{subjects.bridge(user.worker)}.>")
    if not (publish and subscribe):
        # nats-server reads an empty list as "everything".
        raise ValueError(f"The user {user.name!r} is no app, approver, operator or worker.")
    return Permissions(publish, subscribe)
