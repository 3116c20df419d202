ARG BASE=python:3.13-slim

FROM ${BASE} AS build
RUN apt-get update && apt-get install --yes --no-install-recommends gcc libc6-dev
WORKDIR /src
COPY pyproject.toml constraints.txt README.md ./
COPY gateway gateway
COPY config config
COPY examples examples
COPY deploy deploy
RUN python3 -m venv --upgrade-deps /opt/oncegate \
 && HATCH_BUILD_HOOKS_ENABLE=1 /opt/oncegate/bin/pip install --no-cache-dir \
    --constraint constraints.txt --build-constraint constraints.txt '.[otel,postgres]' \
 && /opt/oncegate/bin/oncegate --version | grep compiled \
 && /opt/oncegate/bin/pip uninstall --yes pip

FROM ${BASE}
COPY --from=build /opt/oncegate /opt/oncegate
RUN install -d -o 10001 -g 10001 -m 0700 /data
ENV PATH=/opt/oncegate/bin:$PATH \
    ONCEGATE_LISTEN=0.0.0.0:8080 \
    ONCEGATE_ADMIN_LISTEN=0.0.0.0:8081
# So that the container's log keeps what `oncegate keys` changes.
ENV ONCEGATE_AUDIT_FILE=/proc/1/fd/2
USER 10001:10001
# The image names no store. A SQLite file belongs here, on a named volume, or a new container forgets every key.
WORKDIR /data
VOLUME /data
EXPOSE 8080 8081
HEALTHCHECK --interval=10s --timeout=5s --start-period=10s CMD ["python3", "-c", "import http.client, os; \
c = http.client.HTTPConnection('127.0.0.1', os.environ['ONCEGATE_ADMIN_LISTEN'].split(':')[-1], 3); \
c.request('GET', '/healthz'); exit(c.getresponse().status != 200)"]
ENTRYPOINT ["oncegate"]
CMD ["run"]
