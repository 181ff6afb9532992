"""Stored bytes with an id, and the messages that put them in and get them out.

An upload is `OpenUpload` to any copy of the store, then `PutChunk`s and `FinishUpload` to the copy that answered. A
download is `DescribeArtifact`, then one `ReadChunk` for each chunk. Every request is one line of JSON, has a reply
address of its own, and may be sent again.
"""

import hashlib
import re
from typing import Annotated

from msgspec import Meta

from toolbus_contracts.errors import RequestRejected, ToolbusError
from toolbus_contracts.subjects import Peer
from toolbus_contracts.wire import Answer, AnswerPart, Message, Text, Token, encode

CHUNK_BYTES = 512 * 1024
ARTIFACT_ID = re.compile(r"art_[0-9a-f]{32}")
MAX_ID_CHARS = 128
MAX_MEDIA_TYPE_CHARS = 255
MEDIA_TYPE = re.compile(r"[A-Za-z0-9!#$&^_.+-]+/[A-Za-z0-9!#$&^_.+-]+( *;[ -~]*)?")

ArtifactId = Annotated[str, Meta(min_length=1, max_length=MAX_ID_CHARS, description="The id of an artifact.")]
MediaType = Annotated[str, Meta(max_length=MAX_MEDIA_TYPE_CHARS, pattern=f"^{MEDIA_TYPE.pattern}$")]
Sha256 = Annotated[str, Meta(max_length=64, pattern="^[0-9a-f]{64}$")]
Count = Annotated[int, Meta(ge=0, le=2**53)]


class ArtifactNotFound(RequestRejected):
    """No artifact has this id, or it belongs to someone else."""

    code = "artifact-not-found"


class ArtifactTooLarge(RequestRejected):
    """The data is over the size limit of one artifact."""

    code = "artifact-too-large"


class ArtifactQuotaExceeded(RequestRejected):
    """The principal, the app or the store has no room for the data."""

    code = "artifact-quota-exceeded"


class ArtifactInUse(RequestRejected):
    """A call that is still kept names the artifact."""

    code = "artifact-in-use"


class UploadExpired(RequestRejected):
    """The upload was silent for too long or its principal was erased, and what it had sent was removed."""

    code = "upload-expired"


class ArtifactDamaged(ToolbusError):
    """The bytes do not have the SHA-256 that they should."""

    code = "artifact-damaged"


class ImportFailed(ToolbusError):
    """A URL may not be fetched, or could not be."""

    code = "import-failed"


def not_found() -> ArtifactNotFound:
    return ArtifactNotFound("There is no such artifact.")


def too_large(limit: int) -> ArtifactTooLarge:
    return ArtifactTooLarge(f"An artifact may have at most {limit:,} bytes.")


class Artifact(AnswerPart, frozen=True, kw_only=True):
    """A stored file. Its bytes are fetched by its id."""

    id: ArtifactId
    media_type: MediaType
    size: Count
    sha256: Sha256


class ArtifactEntry(Artifact, frozen=True, kw_only=True):
    """An artifact in a list, with its owner."""

    app: str
    principal: str
    created_at: float
    cursor: str


def subject(peer: Peer, store: str | None = None) -> str:
    """Where a peer reaches any copy of the store, or the one named."""
    return f"{peer.prefix}.artifacts-{store}" if store else f"{peer.prefix}.artifacts"


def artifact_id(app: str, principal: str, upload: str) -> str:
    """Made from the upload's random token, so that a resend gets the same id and nobody can pick one."""
    return "art_" + hashlib.sha256(encode((app, principal, upload))).hexdigest()[:32]


def chunk_count(size: int) -> int:
    return -(-size // CHUNK_BYTES)


class ArtifactRequest(Message, frozen=True, kw_only=True):
    """An app or operator that names a principal reaches only theirs. A worker names the run that it acts for."""

    principal: Text | None = None
    run: Text | None = None


class OpenUpload(ArtifactRequest, frozen=True, kw_only=True):
    """Begin an upload, or take it up again. `size` reserves room ahead; an upload may go past it."""

    upload: Token
    size: Count = 0
    # Set once it has been opened, so that an upload of which nothing is left is not begun anew in its middle.
    again: bool = False


class UploadOpened(Answer, frozen=True, kw_only=True):
    """Which copy of the store takes the rest of the upload. If it answers Retry or nothing, open it again."""

    store: Token


class PutChunk(Message, frozen=True, kw_only=True):
    """Followed, in the same NATS message, by a newline and the raw bytes: 512 KiB, or fewer in the last chunk."""

    upload: Token
    index: Count


class ChunkStored(Answer, frozen=True, kw_only=True):
    """The chunk is on disk. `window` is how many the sender may have on their way at once."""

    window: Annotated[int, Meta(ge=1)]


class FinishUpload(ArtifactRequest, frozen=True, kw_only=True):
    """Make the upload readable, if what was stored has this size and digest."""

    upload: Token
    media_type: MediaType
    size: Count
    sha256: Sha256


class AbortUpload(ArtifactRequest, frozen=True, kw_only=True):
    """Remove what an unfinished upload has stored."""

    upload: Token


class DescribeArtifact(ArtifactRequest, frozen=True, kw_only=True):
    """Ask for an artifact's media type, size and digest."""

    id: ArtifactId


class ArtifactFound(Answer, frozen=True, kw_only=True):
    """The artifact is on disk."""

    artifact: Artifact


class ReadChunk(ArtifactRequest, frozen=True, kw_only=True):
    """The answer is the chunk's raw bytes. An empty one means no; `DescribeArtifact` then says why."""

    id: ArtifactId
    index: Count


class ListArtifacts(ArtifactRequest, frozen=True, kw_only=True):
    """Newest first. Only an operator's `app` counts."""

    app: Text | None = None
    before: Annotated[str, Meta(pattern="^[0-9]{1,19}$")] | None = None
    limit: Annotated[int, Meta(ge=1, le=1000)] = 100


class ArtifactPage(Answer, frozen=True, kw_only=True):
    """One page of a list."""

    artifacts: list[ArtifactEntry]
    more: bool


class DeleteArtifact(ArtifactRequest, frozen=True, kw_only=True):
    """Remove an artifact that no kept call names. With `force`, which is for operators, remove it regardless."""

    id: ArtifactId
    force: bool = False
    # The same on every send, so that a resend is not told that the artifact was never there.
    request_id: Token
