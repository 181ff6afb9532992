"""A NATS as a company runs it: toolbus gets an account, and no rights in the system account unless they are granted."""

import base64
import json
import os
import time

import nkeys

from toolbus.deploy.nodes import LOOPBACK, loopback_nodes
from toolbus_actors.runtime.servers import SERVER_REPORTS

NO_LIMITS = {"subs": -1, "data": -1, "payload": -1}
ACCOUNT_LIMITS = NO_LIMITS | {"imports": -1, "exports": -1, "wildcards": True, "conn": -1, "leaf": -1}
STORE_BYTES = 1 << 30


class Identity:
    def __init__(self, prefix):
        self.seed = nkeys.encode_seed(os.urandom(32), prefix).decode()
        self._pair = nkeys.from_seed(bytearray(self.seed.encode()))
        self.public = self._pair.public_key.decode()

    def issue(self, subject, name, kind, **claims):
        body = {"iat": int(time.time()), "iss": self.public, "sub": subject.public, "name": name, "jti": name}
        parts = [{"typ": "JWT", "alg": "ed25519-nkey"}, body | {"nats": claims | {"type": kind, "version": 2}}]
        signed = ".".join(_base64(json.dumps(part).encode()) for part in parts)
        return f"{signed}.{_base64(self._pair.sign(signed.encode()))}"


def _base64(data):
    return base64.urlsafe_b64encode(data).rstrip(b"=").decode()


def server_config(folder, rest):
    """Returns the config's path and the server's URL."""
    [node] = loopback_nodes(1)
    store = f'jetstream: {{store_dir: "{folder}/store", sync_interval: always}}'
    (folder / "nats.conf").write_text(f'server_name: theirs\nlisten: "{LOOPBACK}:{node.port}"\n{store}\n{rest}\n')
    return folder / "nats.conf", f"nats://{LOOPBACK}:{node.port}"


def operator_mode(folder, users):
    """`users` is what `toolbus permissions --format json` prints. Each gets NAME.creds, laid out as nsc writes it."""
    operator = Identity(nkeys.PREFIX_BYTE_OPERATOR)
    system, account = Identity(nkeys.PREFIX_BYTE_ACCOUNT), Identity(nkeys.PREFIX_BYTE_ACCOUNT)
    service = {"subject": SERVER_REPORTS, "type": "service"}
    jetstream = {"disk_storage": STORE_BYTES, "streams": 10, "consumer": -1, "max_bytes_required": True}
    accounts = {
        system.public: operator.issue(
            system, "SYS", "account", limits=ACCOUNT_LIMITS, exports=[service | {"response_type": "Stream"}]
        ),
        account.public: operator.issue(
            account,
            "TOOLBUS",
            "account",
            limits=ACCOUNT_LIMITS | jetstream,
            imports=[service | {"account": system.public}],
        ),
    }
    for user in users:
        key = Identity(nkeys.PREFIX_BYTE_USER)
        rights = {"pub": {"allow": user["publish"]}, "sub": {"allow": user["subscribe"]}}
        jwt = account.issue(key, user["name"], "user", **rights, **NO_LIMITS)
        (folder / f"{user['name']}.creds").write_text(
            f"-----BEGIN NATS USER JWT-----\n{jwt}\n------END NATS USER JWT------\n\n"
            f"-----BEGIN USER NKEY SEED-----\n{key.seed}\n------END USER NKEY SEED------\n"
        )
    trusted = operator.issue(operator, "company", "operator", system_account=system.public)
    return server_config(folder, f'operator: "{trusted}"\nresolver: MEMORY\nresolver_preload: {json.dumps(accounts)}')


def with_nkeys(folder, printed):
    """`printed` is what `toolbus permissions` prints. Each user gets NAME.nk, and the NAME.json of its comment."""
    files = [json.loads(line.partition(": ")[2]) for line in printed.splitlines() if line.lstrip().startswith("#")]
    for file in files:
        key = Identity(nkeys.PREFIX_BYTE_USER)
        (folder / file["key_file"]).write_text(key.seed)
        printed = printed.replace(f'"PUBLIC_KEY_OF_{file["user"]}"', key.public)
    account = f"TOOLBUS: {{\njetstream: {{max_file: {STORE_BYTES}}}\n{printed}}}"
    config, url = server_config(folder, f"system_account: SYS\naccounts: {{\nSYS: {{}}\n{account}\n}}")
    for file in files:
        (folder / f"{file['user']}.json").write_text(json.dumps(file | {"urls": [url]}))
    return config, url
