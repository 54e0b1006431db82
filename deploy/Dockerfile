# Build from the repository's root: docker build -f deploy/Dockerfile -t gcs-placement .
# Functions are sent only between equal versions of Python. Give yours with --build-arg PYTHON=3.11
ARG PYTHON=3.12
FROM python:${PYTHON}-slim AS build
WORKDIR /source
COPY pyproject.toml README.md ./
COPY common common
COPY protos protos
COPY client client
COPY gcs gcs
RUN python -m venv /opt/gcs && /opt/gcs/bin/pip install --no-cache-dir '.[postgres,kubernetes]'

FROM python:${PYTHON}-slim
# The processes that work leaves behind fall to process 1, which has to reap them.
RUN apt-get update && apt-get install --yes --no-install-recommends tini \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --create-home gcs \
    && install -d -o gcs -g gcs -m 700 /var/lib/gcs
COPY --from=build /opt/gcs /opt/gcs
ENV PATH=/opt/gcs/bin:$PATH GCS_DATA_DIR=/var/lib/gcs/data GCS_LOG_FORMAT=json
USER 10001
WORKDIR /home/gcs
EXPOSE 7420
ENTRYPOINT ["tini", "--", "gcs"]
CMD ["server", "--listen", "0.0.0.0:7420"]
