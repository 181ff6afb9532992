# toolbus on one machine: three NATS nodes, each actor as a service, and a demo shop. See docs/how-to/deploy.md.
#
#   docker compose up --build --wait
#   docker compose up --wait --scale worker=3

name: toolbus

x-confined: &confined
  user: "10001:10001"
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  init: true
  restart: unless-stopped
  logging:
    options: { max-size: 20m, max-file: "5" }

x-nats: &nats
  <<: *confined
  image: nats:2.15.1-alpine
  depends_on:
    init: { condition: service_completed_successfully }
  healthcheck:
    # Docker gives containers the proxy in its client's config, if there is one. A health check must not use it.
    test: [CMD, wget, -q, -Y, "off", -O, /dev/null, "http://127.0.0.1:8222/healthz"]
    interval: 5s
    timeout: 5s
    start_period: 60s

x-environment: &environment
  TOOLBUS_CREDS: /creds/creds.json
  TOOLBUS_DIR: /data
  TOOLBUS_MONITOR: 0.0.0.0:9464
  TOOLBUS_LOG_FORMAT: json
  OTEL_EXPORTER_OTLP_ENDPOINT: ${OTEL_EXPORTER_OTLP_ENDPOINT:-}

x-toolbus: &toolbus
  <<: *confined
  build: .
  environment: *environment
  depends_on:
    nats1: { condition: service_healthy }
    nats2: { condition: service_healthy }
    nats3: { condition: service_healthy }
  healthcheck:
    test:
      - CMD
      - python
      - -c
      - import urllib.request as u; u.build_opener(u.ProxyHandler({})).open('http://127.0.0.1:9464/readyz')
    interval: 5s
    timeout: 10s
    start_period: 60s

services:
  # Makes passwords and certificates on the first start, and keeps them on later ones. It alone sees all of them:
  # every other service gets a volume with its own.
  init:
    <<: *confined
    build: .
    restart: "no"
    network_mode: none
    command:
      - sh
      - -ec
      - |
        umask 077
        toolbus init --dir /deployment --server-dir /nats \
          --nodes nats1,nats2,nats3 --listen 0.0.0.0 --tls --monitor-port 8222 \
          --app backend --operator operator --bridge bridge@backend \
          --worker shop=lookup_order,refund_order,track_parcel,delete_order,charge,ship,place_order
        cp /deployment/node1/* /nats/node1/
        cp /deployment/node2/* /nats/node2/
        cp /deployment/node3/* /nats/node3/
        cp /deployment/creds/core.json /out/core/creds.json
        cp /deployment/creds/shop.json /out/worker/creds.json
        cp /deployment/creds/bridge.json /out/bridge/creds.json
        cp /deployment/creds/operator.json /out/console/creds.json
        test -s /deployment/bridge-secret || python -c 'import secrets; print(secrets.token_hex(32))' > /deployment/bridge-secret
        cp /deployment/bridge-secret /out/bridge/secret
    volumes:
      - deployment:/deployment
      - nats1:/nats/node1
      - nats2:/nats/node2
      - nats3:/nats/node3
      - core-creds:/out/core
      - worker-creds:/out/worker
      - bridge-creds:/out/bridge
      - console-creds:/out/console

  nats1:
    <<: *nats
    command: [nats-server, -c, /nats/node1/nats.conf]
    volumes: ["nats1:/nats/node1"]
    ports: ["127.0.0.1:4222:4222"]

  nats2:
    <<: *nats
    command: [nats-server, -c, /nats/node2/nats.conf]
    volumes: ["nats2:/nats/node2"]
    ports: ["127.0.0.1:4223:4222"]

  nats3:
    <<: *nats
    command: [nats-server, -c, /nats/node3/nats.conf]
    volumes: ["nats3:/nats/node3"]
    ports: ["127.0.0.1:4224:4222"]

  router:
    <<: *toolbus
    command: [toolbus, serve, router]
    volumes: ["core-creds:/creds:ro"]

  authorizer:
    <<: *toolbus
    command: [toolbus, serve, authorizer, --policy, /app/policy.toml]
    volumes: ["core-creds:/creds:ro", "./compose:/app:ro"]

  # One leads and one stands by. Each takes an index of its own in the volume.
  executor:
    <<: *toolbus
    command: [toolbus, serve, executor]
    volumes: ["core-creds:/creds:ro", "index:/data"]
    deploy: { replicas: 2 }

  artifacts:
    <<: *toolbus
    command: [toolbus, serve, artifacts]
    volumes: ["core-creds:/creds:ro"]

  worker:
    <<: *toolbus
    command: [toolbus, worker, /app/shop.py]
    environment:
      <<: *environment
      SHOP_DATABASE: /data/shop.sqlite
    volumes: ["worker-creds:/creds:ro", "./compose:/app:ro", "shop:/data"]
    # Longer than a tool's timeout and the 30 s that a write may overrun it, so that no running call is killed.
    stop_grace_period: 100s

  bridge:
    <<: *toolbus
    command: [toolbus, bridge, /app/storefront.py, --host, 0.0.0.0, --port, "8780"]
    environment:
      <<: *environment
      BRIDGE_SECRET_FILE: /creds/secret
    volumes: ["bridge-creds:/creds:ro", "./compose:/app:ro"]
    ports: ["127.0.0.1:8780:8780"]

  console:
    <<: *toolbus
    command: [toolbus, console, --host, 0.0.0.0, --port, "8700"]
    volumes: ["console-creds:/creds:ro"]
    ports: ["127.0.0.1:8700:8700"]

volumes:
  deployment:
  nats1:
  nats2:
  nats3:
  core-creds:
  worker-creds:
  bridge-creds:
  console-creds:
  index:
  shop:
