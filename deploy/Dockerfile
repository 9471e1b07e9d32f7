# Build from the repository's root: docker build -f deploy/Dockerfile -t loraguard .
FROM python:3.11-slim-bookworm AS build
COPY . /source
RUN python -m venv /opt/loraguard \
    && /opt/loraguard/bin/pip install --no-cache-dir --constraint /source/requirements.lock '/source[ray,4bit]'

FROM python:3.11-slim-bookworm
# KubeRay's default probes can run wget, and it starts ray from a login shell, which resets PATH.
# hadolint ignore=DL3008
RUN apt-get update && apt-get install -y --no-install-recommends wget && rm -rf /var/lib/apt/lists/* \
    && ln -s /opt/loraguard/bin/ray /usr/local/bin/ray \
    && useradd --uid 10001 --create-home --home-dir /var/lib/loraguard loraguard
COPY --from=build /opt/loraguard /opt/loraguard
ENV PATH=/opt/loraguard/bin:$PATH \
    LORAGUARD_HOME=/var/lib/loraguard/home \
    HF_HOME=/var/lib/loraguard/bases \
    LORAGUARD_MONITOR_HOST=0.0.0.0 \
    LORAGUARD_MONITOR_PORT=9464
USER 10001
VOLUME /var/lib/loraguard
EXPOSE 9464
HEALTHCHECK --start-period=60s CMD ["python", "-c", "import urllib.request as request; request.urlopen('http://127.0.0.1:9464/healthz', timeout=10)"]
ENTRYPOINT ["loraguard"]
CMD ["daemon"]
