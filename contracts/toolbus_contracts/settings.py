"""The limits and timings, each of which is a setting."""

from typing import Annotated

import msgspec
from msgspec import Meta

KIB = 1024
GIB = 1024**3


class Settings(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Each field is also an environment variable: `lease` is `TOOLBUS_LEASE`. Times are in seconds."""

    max_input_bytes: Annotated[int, Meta(ge=2, le=768 * KIB, description="Largest input, as JSON.")] = 512 * KIB
    max_depth: Annotated[int, Meta(ge=1, le=100, description="Deepest nesting of an input or output.")] = 64
    max_output_bytes: Annotated[int, Meta(ge=4, le=768 * KIB, description="Largest output budget.")] = 512 * KIB
    default_timeout: Annotated[float, Meta(gt=0, description="Timeout of a tool that states none.")] = 60.0
    start_within: Annotated[float, Meta(gt=0, description="Longest wait in queue and lane, unless a call says.")] = 300
    overrun: Annotated[float, Meta(ge=0, description="How long a write may run on past its deadline.")] = 30.0
    lease: Annotated[float, Meta(ge=0.5, description="How long a worker may be silent before it is lost.")] = 10.0
    max_attempts: Annotated[int, Meta(ge=1, description="Runs of a repeatable call whose workers are lost.")] = 3
    approval_wait: Annotated[float, Meta(gt=0, description="How long a call waits for approval.")] = 86_400.0
    retention: Annotated[float, Meta(gt=0, description="How long a finished call and its key are kept.")] = 604_800.0
    business_id_retention: Annotated[
        float, Meta(ge=0, description="How long a pruned call's business id, or an erased call's key, stays used.")
    ] = 400 * 86_400.0
    max_waiting: Annotated[int, Meta(ge=1, description="Unfinished calls per tool.")] = 100_000
    flow_timeout: Annotated[float, Meta(gt=0, description="Timeout of a flow that states none.")] = 2_592_000.0
    max_flow_steps: Annotated[int, Meta(ge=1, le=100_000, description="Steps of one flow.")] = 10_000
    max_flow_depth: Annotated[int, Meta(ge=1, le=100, description="Levels of flows that call flows.")] = 8
    max_flow_children: Annotated[int, Meta(ge=1, description="Unfinished calls of one flow; more wait.")] = 1000
    flow_linger: Annotated[float, Meta(ge=0, description="How long a waiting flow stays in a worker's memory.")] = 60.0
    max_scope: Annotated[int, Meta(ge=1, le=2048, description="Tools in one scope.")] = 256
    max_description_chars: Annotated[int, Meta(ge=1, le=32_000, description="Longest tool description.")] = 4000
    max_schema_bytes: Annotated[int, Meta(ge=2, le=128 * KIB, description="Largest input or output schema.")] = 64 * KIB
    check_timeout: Annotated[
        float, Meta(gt=0, description="Processor time for one check of an input, an output, a schema or conditions.")
    ] = 2.0
    policy_timeout: Annotated[float, Meta(gt=0, description="How long a policy function may take.")] = 5.0
    model_cooldown: Annotated[float, Meta(gt=0, description="First rest of a failing model; up to 12 times it.")] = 5.0
    max_conversation_bytes: Annotated[
        int, Meta(ge=1, description="The inputs and replies of one conversation, all turns together.")
    ] = 16 * KIB * KIB
    max_reference_bytes: Annotated[int, Meta(ge=1, description="Input media of one model call.")] = 100 * KIB * KIB
    handler_attempts: Annotated[int, Meta(ge=1, description="Quick tries of an event, before it is put off.")] = 5
    handler_backoff: Annotated[float, Meta(gt=0, description="First pause between tries; it doubles, to 300.")] = 0.5
    handler_retry_for: Annotated[
        float, Meta(ge=0, description="How long an event that was put off is tried, before it is set aside.")
    ] = 86_400.0
    erase_within: Annotated[float, Meta(gt=0, description="How soon erased data has left every file.")] = 86_400.0
    unavailable_after: Annotated[float, Meta(gt=0, description="How long a client waits for a silent bus.")] = 60.0
    failover_after: Annotated[float, Meta(ge=0.2, description="How long the leading executor may be silent.")] = 3.0
    replicas: Annotated[int, Meta(ge=0, le=5, description="Copies of stored data; 0 is 3 on a cluster, else 1.")] = 0
    trust_flushing: Annotated[
        bool, Meta(description="Take servers that do not show their settings to flush each write to disk.")
    ] = False
    store_bytes: Annotated[
        int, Meta(ge=0, description="Size of the journal; 0 keeps its size, at first 8 GiB or what the server has.")
    ] = 0
    min_free_disk_bytes: Annotated[
        int, Meta(ge=0, description="New calls are refused when the executor's disk has less room.")
    ] = 256 * KIB * KIB
    max_artifact_bytes: Annotated[int, Meta(ge=1, le=16 * GIB, description="Largest artifact.")] = GIB
    artifact_store_bytes: Annotated[
        int, Meta(ge=0, description="Size of the artifact store; 0 keeps its size, at first 8 GiB or what fits.")
    ] = 0
    artifact_app_bytes: Annotated[int, Meta(ge=1, description="What one app's artifacts may add up to.")] = 6 * GIB
    artifact_principal_bytes: Annotated[
        int, Meta(ge=1, description="What one principal's artifacts may add up to.")
    ] = 2 * GIB
    artifact_retention: Annotated[
        float, Meta(gt=0, description="How long an artifact is kept, unless a kept call names it.")
    ] = 604_800.0
    upload_timeout: Annotated[float, Meta(gt=0, description="How long an upload may be silent.")] = 600.0
    import_max_bytes: Annotated[int, Meta(ge=1, description="Largest import from a URL.")] = 100 * KIB * KIB
    import_timeout: Annotated[float, Meta(gt=0, description="How long a whole import may take.")] = 60.0
    import_redirects: Annotated[int, Meta(ge=0, le=20, description="Redirects that an import follows.")] = 5
    import_networks: Annotated[
        str, Meta(description="Private networks that imports may reach, such as `10.1.0.0/16,10.2.0.7`.")
    ] = ""
