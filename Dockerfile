# The scoring service. See docs/deployment.md.
# nvcc and torch must be of one CUDA version.
FROM nvidia/cuda:13.0.1-devel-ubuntu24.04

RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ python3-dev python3-venv \
    && rm -rf /var/lib/apt/lists/* \
    && python3 -m venv /opt/venv
ENV PATH=/opt/venv/bin:$PATH XDG_CACHE_HOME=/cache

COPY . /opt/source
RUN pip install --no-cache-dir --constraint /opt/source/constraints.txt "/opt/source[service]"

# It stays root, which lets it give each submission a user id of its own.
WORKDIR /srv
VOLUME /cache
EXPOSE 8400
ENTRYPOINT ["kernelbench-env", "scorer", "--host", "0.0.0.0", "--port", "8400"]
