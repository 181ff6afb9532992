FROM python:3.11-slim AS build
COPY . /src
RUN python -m venv /opt/toolbus \
    && /opt/toolbus/bin/pip install --no-cache-dir -c /src/constraints.txt "/src[metrics,nkeys,otel,tls]"

FROM python:3.11-slim
COPY --from=build /opt/toolbus /opt/toolbus
# A new volume takes its owner from the folder that it is first mounted on, so each mount point is made here.
RUN useradd --uid 10001 --user-group --no-create-home toolbus \
    && install -d -o toolbus -g toolbus -m 700 /data /creds /deployment \
        /nats/node1 /nats/node2 /nats/node3 /out/core /out/worker /out/bridge /out/console
ENV PATH=/opt/toolbus/bin:$PATH TOOLBUS_DIR=/data
USER 10001:10001
CMD ["toolbus", "--help"]
