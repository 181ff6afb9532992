# Written by scripts/generate.
asyncapi: 3.0.0
info:
  title: toolbus
  version: 0.1.0
  license:
    name: Apache-2.0
  description: |
    What an app or a worker says to toolbus, over core NATS. Neither needs JetStream.

    ## Messages

    A message is one JSON object in UTF-8, of at most 1,044,480 bytes. `type` names its schema in `schemas/`, and `v` is 1.
    A field that has a default may be left out, by either side. The bus answers an unknown type, version or field with
    `Rejected`. Times are in seconds.

    A credentials file is JSON with the `urls` of the servers, a NATS `user` and `password`, and, where TLS is required, the
    authority's certificate in `tls_ca`. It lets a peer publish under `toolbus.<role>.<name>` and subscribe under
    `toolbus.inbox.<role>.<name>`. Set the NATS client's inbox prefix to the latter: a request with any other reply address
    is dropped.

    Any message may be lost, and any request is safe to send again. Send it again after a second without an answer, and
    after a short pause on `Retry` or on NATS's "no responders". `Rejected` is final.

    ## Sending much

    A connection may send calls and results of up to 64 KiB each, until 192 KiB of them are unanswered. Before any other, it
    should ask for credit, so that the messages of others do not wait behind its own. The bus does not enforce this.

    1. Send `AskCredit` on `credit`, with the message's size and the reply address that the message will have. Send it again
       every second.
    2. When a `Credit` is `granted`, send the message within a second. A `Report` then has that reply address too, though it
       gets no answer there.

    ## Making a call

    1. Send a `CallRequest` on `call`, with a random `request_id`. Its reply address may get several answers.
    2. To send it again, keep the `request_id` and raise `send` by one. Once you have, ignore a `CallResult` that is
       `provisional`.
    3. A `CallResult` ends the exchange. `Pending` says that the call is stored: from then on send `Wait` on `request`
       every two seconds, with the same reply address, until a `CallResult` comes.

    ## Writing a worker

    Each running copy of a worker is an instance, named by a random token that is new at each start.

    ### Start

    1. Subscribe to `orders` and to `presence`.
    2. Send `Hello` on `work`. `Welcome` gives the `lease`: an instance that is silent for so long is lost.
    3. Send one `Register` for each tool on `register`. Give a tool that is not a `read` the `lane` `"@session"`, unless its
       calls may overlap within a session.
    4. Send a full report, and then another every second or every fifth of the lease, whichever is shorter.

    ### Reports

    Every `Report` has `clock`, read from a clock that never jumps. A full report also has:

    - `obeyed`: the `mark` of the last orders obeyed; at first `[0, 0]`.
    - `held`: every `run` that came in those orders or earlier ones and is not yet acknowledged, running or ended. The
      executor takes a run that is missing here as never started, **and starts it again**.
    - `results`: those not yet acknowledged. If they would not fit one message, send them in reports of their own first.

    Send a report at once when a run ends, with its result. Send a full one on each message on `presence`, and after
    reconnecting.

    ### Orders

    Compare `mark` with `obeyed`, first number first. Drop orders that are not above it. Otherwise, before sending any
    further report, make it the new `obeyed` and do what the orders say:

    | Field | What to do |
    | --- | --- |
    | `acknowledged` | Forget these runs and their results. |
    | `jobs` | Hold each and run it, unless it is held already. If the clock is past `start_by`, or the instance is stopping, report it as `unstarted` instead. |
    | `stop` | Tell these runs to stop. Interrupt one only if its tool is a `read` or `idempotent`. |
    | `probe` | Send a report now. A call that is not repeatable goes only to an instance that has just reported. |
    | `stranger` | Send `Hello` again, then each `Register` with `again`, then a full report. Do the same when the first number of `mark` has risen, other than from 0: another executor leads. |

    A job's `input` has passed the tool's schema and has its defaults filled in. Tell a run to stop after its `timeout`, and
    interrupt it after `interrupt_after`. A run that cannot be interrupted stays held until it ends.

    | `ended` | When |
    | --- | --- |
    | `returned` | With `output`, whose JSON has at most `max_output_bytes`. The executor checks it against the schema. |
    | `error` | The tool declined and changed nothing. Callers and models see `code`, `message` and `retryable`. |
    | `raised` | It failed unexpectedly. Put the error's text in `detail` and nowhere else. |
    | `unknown` | It cannot tell whether its effect happened. |
    | `invalid-output`, `too-large` | Its output is not JSON, or is over the budget. |
    | `interrupted` | It was interrupted. |
    | `unstarted` | None of its code ran. The call is queued again. |
    | `bad-input` | None of its code ran, because it does not take this input. Callers see `message`. |
    | `model-failed` | A model's provider failed; `code` says how. |

    A report that the executor cannot decode is dropped whole, without an answer, so keep to the lengths in the schema.

    ### Heartbeats

    Send `Beat` on `work` five times a lease, from a thread of its own if tools can block the reports. Treat the `stop` of
    `Renewed` like that of orders. When no `Renewed` has come for a lease, tell every run to stop.

    ### Stop

    1. Set `draining` in every report from now on, and send one.
    2. Wait until each run has ended and its result is acknowledged.
    3. Send `Goodbye`, with whatever is still held, and start nothing after it.

    ### Event handlers

    `Subscribe` once at the start: on `listen` for one tool's events, or on `work` for those of the worker's own tools. Then
    send `TakeEvents` there in a loop. An event comes again unless each later `TakeEvents` lists it in `held`, until one
    lists it in `handled`.
defaultContentType: application/json
channels:
  call:
    address: toolbus.app.{app}.call
    description: An app makes a call.
    parameters:
      app:
        description: The app's name, from its credentials.
    messages:
      CallRequest:
        $ref: '#/components/messages/CallRequest'
  request:
    address: toolbus.{role}.{name}.request
    description: An app, approver or operator acts on a call or reads the bus.
    parameters:
      role:
        description: '`app`, `approver`, `operator` or `worker`, as the credentials allow.'
      name:
        description: The name of the app, operator or worker. An approver has its app's name.
    messages:
      Wait:
        $ref: '#/components/messages/Wait'
      ReadInput:
        $ref: '#/components/messages/ReadInput'
      Decide:
        $ref: '#/components/messages/Decide'
      Cancel:
        $ref: '#/components/messages/Cancel'
      Resolve:
        $ref: '#/components/messages/Resolve'
      Signal:
        $ref: '#/components/messages/Signal'
      Resume:
        $ref: '#/components/messages/Resume'
      Abandon:
        $ref: '#/components/messages/Abandon'
      ReadEvents:
        $ref: '#/components/messages/ReadEvents'
      ListTools:
        $ref: '#/components/messages/ListTools'
      RetireTool:
        $ref: '#/components/messages/RetireTool'
      RetireHandler:
        $ref: '#/components/messages/RetireHandler'
      Redeliver:
        $ref: '#/components/messages/Redeliver'
      Erase:
        $ref: '#/components/messages/Erase'
      ScrubNow:
        $ref: '#/components/messages/ScrubNow'
      ListModels:
        $ref: '#/components/messages/ListModels'
      ListCalls:
        $ref: '#/components/messages/ListCalls'
      ReadHistory:
        $ref: '#/components/messages/ReadHistory'
      ReadStatus:
        $ref: '#/components/messages/ReadStatus'
      ReadActivity:
        $ref: '#/components/messages/ReadActivity'
      ReadTotals:
        $ref: '#/components/messages/ReadTotals'
      ReadLimits:
        $ref: '#/components/messages/ReadLimits'
  credit:
    address: toolbus.{role}.{name}.credit
    description: An app or a worker asks the executor before it sends a large message.
    parameters:
      role:
        description: '`app`, `approver`, `operator` or `worker`, as the credentials allow.'
      name:
        description: The name of the app, operator or worker. An approver has its app's name.
    messages:
      AskCredit:
        $ref: '#/components/messages/AskCredit'
  events:
    address: toolbus.events.{app}.{tool}.{type}
    description: Each step of a call, at most once. A made-up tool name that cannot be in a subject is `@none`.
    parameters:
      app:
        description: The app's name, from its credentials.
      tool:
        description: The name of a tool or capability.
      type:
        description: The event's type, such as `call.succeeded`. It takes two tokens of the subject.
    messages:
      Event:
        $ref: '#/components/messages/Event'
  work:
    address: toolbus.worker.{worker}.work
    description: A worker speaks to the executor. Every message but a `Report` or `FlowReport` needs a reply address.
    parameters:
      worker:
        description: The worker's name.
    messages:
      Hello:
        $ref: '#/components/messages/Hello'
      Report:
        $ref: '#/components/messages/Report'
      Beat:
        $ref: '#/components/messages/Beat'
      Goodbye:
        $ref: '#/components/messages/Goodbye'
      Subscribe:
        $ref: '#/components/messages/Subscribe'
      TakeEvents:
        $ref: '#/components/messages/TakeEvents'
      ReadTurns:
        $ref: '#/components/messages/ReadTurns'
      FlowReport:
        $ref: '#/components/messages/FlowReport'
      ListFlowTools:
        $ref: '#/components/messages/ListFlowTools'
      TakeInquiries:
        $ref: '#/components/messages/TakeInquiries'
      Reconciled:
        $ref: '#/components/messages/Reconciled'
  register:
    address: toolbus.worker.{worker}.register.{tool}
    description: A worker announces a tool, or a model for a capability.
    parameters:
      worker:
        description: The worker's name.
      tool:
        description: The name of a tool or capability.
    messages:
      Register:
        $ref: '#/components/messages/Register'
      RegisterModel:
        $ref: '#/components/messages/RegisterModel'
  orders:
    address: toolbus.inbox.worker.{worker}.orders.{instance}
    description: The executor speaks to one copy of a worker. Never answer to the reply address.
    parameters:
      worker:
        description: The worker's name.
      instance:
        description: The token that this copy of the worker chose at its start.
    messages:
      Orders:
        $ref: '#/components/messages/Orders'
  ownChildCall:
    address: toolbus.worker.{worker}.child
    description: A flow calls a tool of its own worker.
    parameters:
      worker:
        description: The worker's name.
    messages:
      ChildCall:
        $ref: '#/components/messages/ChildCall'
  childCall:
    address: toolbus.worker.{worker}.call.{tool}
    description: A flow calls a tool that its worker's credentials grant.
    parameters:
      worker:
        description: The worker's name.
      tool:
        description: The name of a tool or capability.
    messages:
      ChildCall:
        $ref: '#/components/messages/ChildCall'
  flowNews:
    address: toolbus.inbox.worker.{worker}.flows.{instance}
    description: What has been added to the logs of the flows that this copy ran last.
    parameters:
      worker:
        description: The worker's name.
      instance:
        description: The token that this copy of the worker chose at its start.
    messages:
      FlowNews:
        $ref: '#/components/messages/FlowNews'
  presence:
    address: toolbus.inbox.worker.{worker}.presence
    description: An empty message, which asks every copy for a full `Report`. Being subscribed shows that the worker is up.
    parameters:
      worker:
        description: The worker's name.
    messages: {}
  listen:
    address: toolbus.worker.{worker}.listen.{tool}
    description: A worker subscribes to a tool's events, takes them, or reads a call. `@all` is every tool.
    parameters:
      worker:
        description: The worker's name.
      tool:
        description: The name of a tool or capability.
    messages:
      Subscribe:
        $ref: '#/components/messages/Subscribe'
      TakeEvents:
        $ref: '#/components/messages/TakeEvents'
      FetchResult:
        $ref: '#/components/messages/FetchResult'
      FetchInput:
        $ref: '#/components/messages/FetchInput'
  artifacts:
    address: toolbus.{role}.{name}.artifacts
    description: Any copy of the artifact store. An upload starts here, with `OpenUpload`. A download is `DescribeArtifact`,
      then one `ReadChunk` for each 524,288 bytes.
    parameters:
      role:
        description: '`app`, `approver`, `operator` or `worker`, as the credentials allow.'
      name:
        description: The name of the app, operator or worker. An approver has its app's name.
    messages:
      OpenUpload:
        $ref: '#/components/messages/OpenUpload'
      AbortUpload:
        $ref: '#/components/messages/AbortUpload'
      DescribeArtifact:
        $ref: '#/components/messages/DescribeArtifact'
      ReadChunk:
        $ref: '#/components/messages/ReadChunk'
      ListArtifacts:
        $ref: '#/components/messages/ListArtifacts'
      DeleteArtifact:
        $ref: '#/components/messages/DeleteArtifact'
  upload:
    address: toolbus.{role}.{name}.artifacts-{store}
    description: The copy of the artifact store that opened an upload takes its chunks and its end.
    parameters:
      role:
        description: '`app`, `approver`, `operator` or `worker`, as the credentials allow.'
      name:
        description: The name of the app, operator or worker. An approver has its app's name.
      store:
        description: The `store` of `UploadOpened`.
    messages:
      PutChunk:
        $ref: '#/components/messages/PutChunk'
      FinishUpload:
        $ref: '#/components/messages/FinishUpload'
  inbox:
    address: toolbus.inbox.{role}.{name}.{tail}
    description: Where answers come. No other reply address is answered.
    parameters:
      role:
        description: '`app`, `approver`, `operator` or `worker`, as the credentials allow.'
      name:
        description: The name of the app, operator or worker. An approver has its app's name.
      tail:
        description: One to four tokens that the sender chooses, each of 1 to 64 letters, digits, `_` or `-`.
    messages:
      CallResult:
        $ref: '#/components/messages/CallResult'
      Pending:
        $ref: '#/components/messages/Pending'
      Progress:
        $ref: '#/components/messages/Progress'
      Done:
        $ref: '#/components/messages/Done'
      Retry:
        $ref: '#/components/messages/Retry'
      Rejected:
        $ref: '#/components/messages/Rejected'
      CallInput:
        $ref: '#/components/messages/CallInput'
      EventPage:
        $ref: '#/components/messages/EventPage'
      ToolPage:
        $ref: '#/components/messages/ToolPage'
      Redelivered:
        $ref: '#/components/messages/Redelivered'
      ModelPage:
        $ref: '#/components/messages/ModelPage'
      CallPage:
        $ref: '#/components/messages/CallPage'
      HistoryPage:
        $ref: '#/components/messages/HistoryPage'
      Status:
        $ref: '#/components/messages/Status'
      Activity:
        $ref: '#/components/messages/Activity'
      TotalsPage:
        $ref: '#/components/messages/TotalsPage'
      LimitPage:
        $ref: '#/components/messages/LimitPage'
      Erasure:
        $ref: '#/components/messages/Erasure'
      Scrubbing:
        $ref: '#/components/messages/Scrubbing'
      Credit:
        $ref: '#/components/messages/Credit'
      Welcome:
        $ref: '#/components/messages/Welcome'
      Renewed:
        $ref: '#/components/messages/Renewed'
      EventBatch:
        $ref: '#/components/messages/EventBatch'
      TurnPage:
        $ref: '#/components/messages/TurnPage'
      FlowTools:
        $ref: '#/components/messages/FlowTools'
      Inquiries:
        $ref: '#/components/messages/Inquiries'
      Guarded:
        $ref: '#/components/messages/Guarded'
      UploadOpened:
        $ref: '#/components/messages/UploadOpened'
      ArtifactFound:
        $ref: '#/components/messages/ArtifactFound'
      ArtifactPage:
        $ref: '#/components/messages/ArtifactPage'
      ChunkStored:
        $ref: '#/components/messages/ChunkStored'
  core:
    address: toolbus.core.{topic}
    description: Between the core actors. No other credentials reach it, and it may change in any release.
    parameters:
      topic:
        description: One or more tokens.
    messages:
      Routed:
        $ref: '#/components/messages/Routed'
      CheckInput:
        $ref: '#/components/messages/CheckInput'
      Command:
        $ref: '#/components/messages/Command'
      Lookup:
        $ref: '#/components/messages/Lookup'
      CatalogEntry:
        $ref: '#/components/messages/CatalogEntry'
      CatalogChanged:
        $ref: '#/components/messages/CatalogChanged'
      WhoRuns:
        $ref: '#/components/messages/WhoRuns'
      RunOwner:
        $ref: '#/components/messages/RunOwner'
      WhichNamed:
        $ref: '#/components/messages/WhichNamed'
      Named:
        $ref: '#/components/messages/Named'
      Alive:
        $ref: '#/components/messages/Alive'
      Verdict:
        $ref: '#/components/messages/Verdict'
      Recheck:
        $ref: '#/components/messages/Recheck'
      AskTerms:
        $ref: '#/components/messages/AskTerms'
      TermsInForce:
        $ref: '#/components/messages/TermsInForce'
      PolicyLookup:
        $ref: '#/components/messages/PolicyLookup'
      PolicyFacts:
        $ref: '#/components/messages/PolicyFacts'
      RequirePolicy:
        $ref: '#/components/messages/RequirePolicy'
      PolicyRequired:
        $ref: '#/components/messages/PolicyRequired'
      EraseArtifacts:
        $ref: '#/components/messages/EraseArtifacts'
      ScrubArtifacts:
        $ref: '#/components/messages/ScrubArtifacts'
      ArtifactsErased:
        $ref: '#/components/messages/ArtifactsErased'
      Scrubbed:
        $ref: '#/components/messages/Scrubbed'
      LookupTurn:
        $ref: '#/components/messages/LookupTurn'
      Earlier:
        $ref: '#/components/messages/Earlier'
operations:
  call:
    action: send
    channel:
      $ref: '#/channels/call'
    reply:
      channel:
        $ref: '#/channels/inbox'
      messages:
      - $ref: '#/channels/inbox/messages/CallResult'
      - $ref: '#/channels/inbox/messages/Pending'
      - $ref: '#/channels/inbox/messages/Progress'
      - $ref: '#/channels/inbox/messages/Done'
      - $ref: '#/channels/inbox/messages/Retry'
      - $ref: '#/channels/inbox/messages/Rejected'
  request:
    action: send
    channel:
      $ref: '#/channels/request'
    reply:
      channel:
        $ref: '#/channels/inbox'
      messages:
      - $ref: '#/channels/inbox/messages/CallResult'
      - $ref: '#/channels/inbox/messages/Pending'
      - $ref: '#/channels/inbox/messages/Progress'
      - $ref: '#/channels/inbox/messages/Done'
      - $ref: '#/channels/inbox/messages/CallInput'
      - $ref: '#/channels/inbox/messages/EventPage'
      - $ref: '#/channels/inbox/messages/ToolPage'
      - $ref: '#/channels/inbox/messages/Redelivered'
      - $ref: '#/channels/inbox/messages/ModelPage'
      - $ref: '#/channels/inbox/messages/CallPage'
      - $ref: '#/channels/inbox/messages/HistoryPage'
      - $ref: '#/channels/inbox/messages/Status'
      - $ref: '#/channels/inbox/messages/Activity'
      - $ref: '#/channels/inbox/messages/TotalsPage'
      - $ref: '#/channels/inbox/messages/LimitPage'
      - $ref: '#/channels/inbox/messages/Erasure'
      - $ref: '#/channels/inbox/messages/Scrubbing'
      - $ref: '#/channels/inbox/messages/Retry'
      - $ref: '#/channels/inbox/messages/Rejected'
  credit:
    action: send
    channel:
      $ref: '#/channels/credit'
    reply:
      channel:
        $ref: '#/channels/inbox'
      messages:
      - $ref: '#/channels/inbox/messages/Credit'
      - $ref: '#/channels/inbox/messages/Rejected'
  events:
    action: receive
    channel:
      $ref: '#/channels/events'
  work:
    action: send
    channel:
      $ref: '#/channels/work'
    reply:
      channel:
        $ref: '#/channels/inbox'
      messages:
      - $ref: '#/channels/inbox/messages/Welcome'
      - $ref: '#/channels/inbox/messages/Renewed'
      - $ref: '#/channels/inbox/messages/Done'
      - $ref: '#/channels/inbox/messages/EventBatch'
      - $ref: '#/channels/inbox/messages/TurnPage'
      - $ref: '#/channels/inbox/messages/FlowTools'
      - $ref: '#/channels/inbox/messages/Inquiries'
      - $ref: '#/channels/inbox/messages/Retry'
      - $ref: '#/channels/inbox/messages/Rejected'
  register:
    action: send
    channel:
      $ref: '#/channels/register'
    reply:
      channel:
        $ref: '#/channels/inbox'
      messages:
      - $ref: '#/channels/inbox/messages/Done'
      - $ref: '#/channels/inbox/messages/Retry'
      - $ref: '#/channels/inbox/messages/Rejected'
  orders:
    action: receive
    channel:
      $ref: '#/channels/orders'
  ownChildCall:
    action: send
    channel:
      $ref: '#/channels/ownChildCall'
    reply:
      channel:
        $ref: '#/channels/inbox'
      messages:
      - $ref: '#/channels/inbox/messages/Guarded'
      - $ref: '#/channels/inbox/messages/Retry'
      - $ref: '#/channels/inbox/messages/Rejected'
  childCall:
    action: send
    channel:
      $ref: '#/channels/childCall'
    reply:
      channel:
        $ref: '#/channels/inbox'
      messages:
      - $ref: '#/channels/inbox/messages/Guarded'
      - $ref: '#/channels/inbox/messages/Retry'
      - $ref: '#/channels/inbox/messages/Rejected'
  flowNews:
    action: receive
    channel:
      $ref: '#/channels/flowNews'
  presence:
    action: receive
    channel:
      $ref: '#/channels/presence'
  listen:
    action: send
    channel:
      $ref: '#/channels/listen'
    reply:
      channel:
        $ref: '#/channels/inbox'
      messages:
      - $ref: '#/channels/inbox/messages/Done'
      - $ref: '#/channels/inbox/messages/EventBatch'
      - $ref: '#/channels/inbox/messages/CallResult'
      - $ref: '#/channels/inbox/messages/CallInput'
      - $ref: '#/channels/inbox/messages/Retry'
      - $ref: '#/channels/inbox/messages/Rejected'
  artifacts:
    action: send
    channel:
      $ref: '#/channels/artifacts'
    reply:
      channel:
        $ref: '#/channels/inbox'
      messages:
      - $ref: '#/channels/inbox/messages/UploadOpened'
      - $ref: '#/channels/inbox/messages/ArtifactFound'
      - $ref: '#/channels/inbox/messages/ArtifactPage'
      - $ref: '#/channels/inbox/messages/Done'
      - $ref: '#/channels/inbox/messages/Retry'
      - $ref: '#/channels/inbox/messages/Rejected'
  upload:
    action: send
    channel:
      $ref: '#/channels/upload'
    reply:
      channel:
        $ref: '#/channels/inbox'
      messages:
      - $ref: '#/channels/inbox/messages/ChunkStored'
      - $ref: '#/channels/inbox/messages/ArtifactFound'
      - $ref: '#/channels/inbox/messages/Retry'
      - $ref: '#/channels/inbox/messages/Rejected'
components:
  messages:
    OpenUpload:
      name: OpenUpload
      summary: Begin an upload, or take it up again. `size` reserves room ahead; an upload may go past it.
      payload:
        $ref: schemas/OpenUpload.json
    UploadOpened:
      name: UploadOpened
      summary: Which copy of the store takes the rest of the upload. If it answers Retry or nothing, open it again.
      payload:
        $ref: schemas/UploadOpened.json
    PutChunk:
      name: PutChunk
      summary: 'Followed, in the same NATS message, by a newline and the raw bytes: 512 KiB, or fewer in the last chunk.'
      payload:
        $ref: schemas/PutChunk.json
    ChunkStored:
      name: ChunkStored
      summary: The chunk is on disk. `window` is how many the sender may have on their way at once.
      payload:
        $ref: schemas/ChunkStored.json
    FinishUpload:
      name: FinishUpload
      summary: Make the upload readable, if what was stored has this size and digest.
      payload:
        $ref: schemas/FinishUpload.json
    AbortUpload:
      name: AbortUpload
      summary: Remove what an unfinished upload has stored.
      payload:
        $ref: schemas/AbortUpload.json
    DescribeArtifact:
      name: DescribeArtifact
      summary: Ask for an artifact's media type, size and digest.
      payload:
        $ref: schemas/DescribeArtifact.json
    ArtifactFound:
      name: ArtifactFound
      summary: The artifact is on disk.
      payload:
        $ref: schemas/ArtifactFound.json
    ReadChunk:
      name: ReadChunk
      summary: The answer is the chunk's raw bytes. An empty one means no; `DescribeArtifact` then says why.
      payload:
        $ref: schemas/ReadChunk.json
    ListArtifacts:
      name: ListArtifacts
      summary: Newest first. Only an operator's `app` counts.
      payload:
        $ref: schemas/ListArtifacts.json
    ArtifactPage:
      name: ArtifactPage
      summary: One page of a list.
      payload:
        $ref: schemas/ArtifactPage.json
    DeleteArtifact:
      name: DeleteArtifact
      summary: Remove an artifact that no kept call names. With `force`, which is for operators, remove it regardless.
      payload:
        $ref: schemas/DeleteArtifact.json
    CallRequest:
      name: CallRequest
      summary: Run a tool. Send it again, with `send` one higher, until an answer comes.
      payload:
        $ref: schemas/CallRequest.json
    CallResult:
      name: CallResult
      summary: A call as its caller may see it.
      payload:
        $ref: schemas/CallResult.json
    Pending:
      name: Pending
      summary: The call is on disk and not yet where the caller wants it. Send `Wait` every few seconds to keep listening.
      payload:
        $ref: schemas/Pending.json
    Progress:
      name: Progress
      summary: What a tool reported while it ran. `index` counts from 0 in each attempt.
      payload:
        $ref: schemas/Progress.json
    Retry:
      name: Retry
      summary: Send the same request again.
      payload:
        $ref: schemas/Retry.json
    Done:
      name: Done
      summary: The request was carried out.
      payload:
        $ref: schemas/Done.json
    Rejected:
      name: Rejected
      summary: The request is malformed, or may not be carried out.
      payload:
        $ref: schemas/Rejected.json
    Wait:
      name: Wait
      summary: Read a call's result, now or when it gets as far as `until`.
      payload:
        $ref: schemas/Wait.json
    ReadInput:
      name: ReadInput
      summary: Read a call's input, as an approver may have changed it. The answer is `CallInput`.
      payload:
        $ref: schemas/ReadInput.json
    CallInput:
      name: CallInput
      summary: Exactly what the tool gets.
      payload:
        $ref: schemas/CallInput.json
    Decide:
      name: Decide
      summary: Approve or deny a parked call. Only operators see `reason`.
      payload:
        $ref: schemas/Decide.json
    Cancel:
      name: Cancel
      summary: Stop a call, as far as that is safe.
      payload:
        $ref: schemas/Cancel.json
    Signal:
      name: Signal
      summary: Give a flow a value that it waits for, or will. A `key` counts once.
      payload:
        $ref: schemas/Signal.json
    Resume:
      name: Resume
      summary: Let a paused flow try again. With `skip`, it need not ask for the writes that it missed. For operators.
      payload:
        $ref: schemas/Resume.json
    Resolve:
      name: Resolve
      summary: Settle an `unknown` call, or say that a failed one had no effect. For operators.
      payload:
        $ref: schemas/Resolve.json
    Abandon:
      name: Abandon
      summary: The sender of a request is going away. It leaves the call that the request made, and no late copy makes one.
      payload:
        $ref: schemas/Abandon.json
    Routed:
      name: Routed
      summary: A call on its way from router to executor, with a route or a refusal. The authorizer adds the verdict. A refusal
        travels on because only the executor knows whether the key belongs to a call that was accepted before.
      payload:
        $ref: schemas/Routed.json
    CheckInput:
      name: CheckInput
      summary: The executor has a router check an approver's input as that of a new call. The answer is `Routed`.
      payload:
        $ref: schemas/CheckInput.json
    Command:
      name: Command
      summary: Any other request from a caller, with the identity that its subject proved.
      payload:
        $ref: schemas/Command.json
    Lookup:
      name: Lookup
      summary: A router asks for a tool's entry.
      payload:
        $ref: schemas/Lookup.json
    CatalogEntry:
      name: CatalogEntry
      summary: The versions of a tool that new calls may use, newest first. Empty if it was never registered.
      payload:
        $ref: schemas/CatalogEntry.json
    CatalogChanged:
      name: CatalogChanged
      summary: Routers must forget what they know of this tool.
      payload:
        $ref: schemas/CatalogChanged.json
    WhoRuns:
      name: WhoRuns
      summary: The artifact store asks whose call a worker is running. The answer is `RunOwner` or `Rejected`.
      payload:
        $ref: schemas/WhoRuns.json
    RunOwner:
      name: RunOwner
      summary: The run may reach the artifacts of this app and principal.
      payload:
        $ref: schemas/RunOwner.json
    WhichNamed:
      name: WhichNamed
      summary: Which of these artifacts, each as (id, app, principal), does a kept call of its owner name?
      payload:
        $ref: schemas/WhichNamed.json
    Named:
      name: Named
      summary: These artifacts must stay.
      payload:
        $ref: schemas/Named.json
    Alive:
      name: Alive
      summary: A core actor's answer to a ping.
      payload:
        $ref: schemas/Alive.json
    AskCredit:
      name: AskCredit
      summary: Ask to send a large `CallRequest` or `Report`. The answer is `Credit`.
      payload:
        $ref: schemas/AskCredit.json
    Credit:
      name: Credit
      summary: 'With `granted`, send the message now. Without, others come first: another answer will follow.'
      payload:
        $ref: schemas/Credit.json
    Erase:
      name: Erase
      summary: Erase a principal's calls and artifacts. An app erases its own principals, and an operator names the app.
      payload:
        $ref: schemas/Erase.json
    Erasure:
      name: Erasure
      summary: How many calls and artifacts were erased, and the ids of the calls that are still there. Those in `unfinished`
        have been cancelled, and go when they end. Those in `unknown` go when they are resolved.
      payload:
        $ref: schemas/Erasure.json
    ScrubNow:
      name: ScrubNow
      summary: Have what was erased leave every file now. To go on waiting, ask again with the answer's `through`.
      payload:
        $ref: schemas/ScrubNow.json
    Scrubbing:
      name: Scrubbing
      summary: It comes when the work is `done`, or after two seconds.
      payload:
        $ref: schemas/Scrubbing.json
    EraseArtifacts:
      name: EraseArtifacts
      summary: 'The executor has the artifact store erase a principal''s artifacts: those in `ids`, and those that `calls`
        stored. Without `ids`, those that no call stored go, and the answer names the calls that stored the others, from `after`
        on.'
      payload:
        $ref: schemas/EraseArtifacts.json
    ScrubArtifacts:
      name: ScrubArtifacts
      summary: The executor has the artifact store get erased artifacts out of a cluster's Raft logs.
      payload:
        $ref: schemas/ScrubArtifacts.json
    ArtifactsErased:
      name: ArtifactsErased
      summary: With `more`, ask again. `calls` is one page, in order.
      payload:
        $ref: schemas/ArtifactsErased.json
    Scrubbed:
      name: Scrubbed
      summary: An executor's index holds no trace of what was erased up to this position.
      payload:
        $ref: schemas/Scrubbed.json
    Event:
      name: Event
      summary: One step of a call. `id` is also the cursor to resume after it. `data` is progress, never input or output.
      payload:
        $ref: schemas/Event.json
    ReadEvents:
      name: ReadEvents
      summary: 'Read stored events after a cursor (None: from now on). If there are none, the answer may take two seconds.
        With a token in `idle` it may take 50, so that a reader need not poll. The same token with no cursor asks how many
        such requests are open, which shows whether one was lost.'
      payload:
        $ref: schemas/ReadEvents.json
    EventPage:
      name: EventPage
      summary: Events in order, and the cursor for the next read.
      payload:
        $ref: schemas/EventPage.json
    ChildCall:
      name: ChildCall
      summary: A flow calls a tool, as its own app and principal. The log shows the call, unless the answer is `Guarded`.
      payload:
        $ref: schemas/ChildCall.json
    Guarded:
      name: Guarded
      summary: The call is no read, and its flow said that it may only read for now. Nothing was stored.
      payload:
        $ref: schemas/Guarded.json
    FlowReport:
      name: FlowReport
      summary: What the flows on one copy of a worker ask for. It gets no answer but `FlowNews`.
      payload:
        $ref: schemas/FlowReport.json
    FlowNews:
      name: FlowNews
      summary: For the copy that ran these flows last.
      payload:
        $ref: schemas/FlowNews.json
    ListFlowTools:
      name: ListFlowTools
      summary: Describe the tools that a running flow may call. The answer is `FlowTools`.
      payload:
        $ref: schemas/ListFlowTools.json
    FlowTools:
      name: FlowTools
      summary: In the order of the flow's list. One that no worker has ever registered is left out.
      payload:
        $ref: schemas/FlowTools.json
    LookupTurn:
      name: LookupTurn
      summary: A router asks about the call that another names in `after`. The answer is `Earlier` or `Rejected`.
      payload:
        $ref: schemas/LookupTurn.json
    Earlier:
      name: Earlier
      summary: The conversation up to and including that call's reply.
      payload:
        $ref: schemas/Earlier.json
    ReadTurns:
      name: ReadTurns
      summary: A worker asks for up to `most` turns, from `call_id` backwards, without the first `skip` parts. They must be
        calls of the principal for whom it holds `run`. The answer is `TurnPage` or `Rejected`.
      payload:
        $ref: schemas/ReadTurns.json
    TurnPage:
      name: TurnPage
      summary: 'As many parts as fit one message, each with its call''s id. A turn has three: its input, its output, and its
        provider state as a string, or null if another model wrote it.'
      payload:
        $ref: schemas/TurnPage.json
    Verdict:
      name: Verdict
      summary: '`rule` names what decided and `detail` holds the raw error. Both are for operators only.'
      payload:
        $ref: schemas/Verdict.json
    Recheck:
      name: Recheck
      summary: Ask the policy about a call that is already stored. The answer is a `Verdict`.
      payload:
        $ref: schemas/Recheck.json
    AskTerms:
      name: AskTerms
      summary: The executor asks an authorizer for its limits. The answer is `TermsInForce`.
      payload:
        $ref: schemas/AskTerms.json
    TermsInForce:
      name: TermsInForce
      summary: Every limit of the policy file.
      payload:
        $ref: schemas/TermsInForce.json
    PolicyLookup:
      name: PolicyLookup
      summary: An authorizer asks for a version of a tool, by default the newest, and whether some names or patterns fit any.
      payload:
        $ref: schemas/PolicyLookup.json
    PolicyFacts:
      name: PolicyFacts
      summary: The version that was found, if any, and those of the names that fit no registered tool.
      payload:
        $ref: schemas/PolicyFacts.json
    RequirePolicy:
      name: RequirePolicy
      summary: Asks whether the bus has been served with a policy. With `from_now_on`, says that it is.
      payload:
        $ref: schemas/RequirePolicy.json
    PolicyRequired:
      name: PolicyRequired
      summary: If `required`, the verdicts of an authorizer that was started without a policy do not count.
      payload:
        $ref: schemas/PolicyRequired.json
    ListTools:
      name: ListTools
      summary: Describe the named tools, or all, in order of name.
      payload:
        $ref: schemas/ListTools.json
    ToolPage:
      name: ToolPage
      summary: With `more`, ask again after the last name.
      payload:
        $ref: schemas/ToolPage.json
    RetireTool:
      name: RetireTool
      summary: Take a tool that nothing serves or waits for out of the catalog, if it is there. For operators.
      payload:
        $ref: schemas/RetireTool.json
    RetireHandler:
      name: RetireHandler
      summary: Forget a durable handler that no live worker runs, if there is one. For operators.
      payload:
        $ref: schemas/RetireHandler.json
    Redeliver:
      name: Redeliver
      summary: Give a durable handler the events that were set aside, or those of one call, again. For operators.
      payload:
        $ref: schemas/Redeliver.json
    Redelivered:
      name: Redelivered
      summary: How many events will be delivered again.
      payload:
        $ref: schemas/Redelivered.json
    ListModels:
      name: ListModels
      summary: Describe the live models.
      payload:
        $ref: schemas/ListModels.json
    ModelPage:
      name: ModelPage
      summary: In order of rank.
      payload:
        $ref: schemas/ModelPage.json
    ListCalls:
      name: ListCalls
      summary: Calls and refusals that match every filter, newest first. An app sees only its own. Each word of `search` must
        be a part of the principal, session, tool, key, business id or lane, in any letter case. `since` and `until` bound
        the time at which a call was made. In the order `expiry` it lists only parked calls, the one that expires soonest
        first.
      payload:
        $ref: schemas/ListCalls.json
    CallPage:
      name: CallPage
      summary: With `more`, there may be older calls.
      payload:
        $ref: schemas/CallPage.json
    ReadHistory:
      name: ReadHistory
      summary: A call's records from number `skip` on, raw errors included. For operators.
      payload:
        $ref: schemas/ReadHistory.json
    HistoryPage:
      name: HistoryPage
      summary: With `more`, ask again and skip what has come.
      payload:
        $ref: schemas/HistoryPage.json
    ReadStatus:
      name: ReadStatus
      summary: Workers, handlers and the store. For operators.
      payload:
        $ref: schemas/ReadStatus.json
    Status:
      name: Status
      summary: The bus as the leading executor sees it at `at`.
      payload:
        $ref: schemas/Status.json
    ReadActivity:
      name: ReadActivity
      summary: Outcomes and latencies over the last `period`, of one tool or all. For operators.
      payload:
        $ref: schemas/ReadActivity.json
    Activity:
      name: Activity
      summary: One tally for each `step` seconds from `start`. The last step is still under way at `at`.
      payload:
        $ref: schemas/Activity.json
    ReadTotals:
      name: ReadTotals
      summary: Each tool's tally since the leader's index was built, in order of name. For operators.
      payload:
        $ref: schemas/ReadTotals.json
    TotalsPage:
      name: TotalsPage
      summary: Refusals for names that are no tool are under `@none`. With `more`, ask again after the last name.
      payload:
        $ref: schemas/TotalsPage.json
    ReadLimits:
      name: ReadLimits
      summary: The limits in force, each with its `top` fullest counts or the one for `per`. An app sees only its own counts.
      payload:
        $ref: schemas/ReadLimits.json
    LimitPage:
      name: LimitPage
      summary: In order of name. With `more`, ask again after the last name.
      payload:
        $ref: schemas/LimitPage.json
    Register:
      name: Register
      summary: Announce one tool. The answer is `Done` or `Rejected`.
      payload:
        $ref: schemas/Register.json
    RegisterModel:
      name: RegisterModel
      summary: Announce a model for the capability in the subject. The answer is `Done` or `Rejected`.
      payload:
        $ref: schemas/RegisterModel.json
    Hello:
      name: Hello
      summary: Introduce a copy, at its start and whenever `Orders.stranger` is set.
      payload:
        $ref: schemas/Hello.json
    Welcome:
      name: Welcome
      summary: The copy must now `Register` each of its tools, and report at least five times a `lease`.
      payload:
        $ref: schemas/Welcome.json
    Orders:
      name: Orders
      summary: What the executor wants of a copy. Drop any whose `mark` is not above the last one obeyed.
      payload:
        $ref: schemas/Orders.json
    Report:
      name: Report
      summary: A copy is alive and able to take orders.
      payload:
        $ref: schemas/Report.json
    Beat:
      name: Beat
      summary: A copy is alive, though perhaps too busy to report. The answer is `Renewed`.
      payload:
        $ref: schemas/Beat.json
    Renewed:
      name: Renewed
      summary: The copy's claims hold for another lease. `stop` repeats the runs that should stop.
      payload:
        $ref: schemas/Renewed.json
    Goodbye:
      name: Goodbye
      summary: The copy has stopped, and will start nothing after the orders that it last obeyed.
      payload:
        $ref: schemas/Goodbye.json
    TakeInquiries:
      name: TakeInquiries
      summary: Ask for up to `room` of a tool's `unknown` calls, to find out how they ended. The answer is `Inquiries`.
      payload:
        $ref: schemas/TakeInquiries.json
    Inquiries:
      name: Inquiries
      summary: For the tool's `reconcile` function. The tool itself must not be run. Send `Reconciled` for each.
      payload:
        $ref: schemas/Inquiries.json
    Reconciled:
      name: Reconciled
      summary: '`returned` says that the call succeeded, and an `error` that is not retryable that it had no effect. Else
        it is asked again later.'
      payload:
        $ref: schemas/Reconciled.json
    Subscribe:
      name: Subscribe
      summary: 'Keep events for a handler from now on: the subject''s tool''s, or on the `work` subject the worker''s own
        tools''.'
      payload:
        $ref: schemas/Subscribe.json
    FetchResult:
      name: FetchResult
      summary: Read the result of a call to the subject's tool.
      payload:
        $ref: schemas/FetchResult.json
    FetchInput:
      name: FetchInput
      summary: Read the input of a call to the subject's tool. The answer is `CallInput`.
      payload:
        $ref: schemas/FetchInput.json
    TakeEvents:
      name: TakeEvents
      summary: Report on events and ask for up to `room` more. `held` lists those still being handled.
      payload:
        $ref: schemas/TakeEvents.json
    EventBatch:
      name: EventBatch
      summary: Events for a handler. If there are none, the answer may take a second.
      payload:
        $ref: schemas/EventBatch.json
