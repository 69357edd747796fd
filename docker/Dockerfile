# The daemon, from the repository's root (see docs/reference/deploy.md):
#   docker build -f docker/Dockerfile -t streamer:slim --build-arg FLAVOR=slim .
#   docker build -f docker/Dockerfile -t streamer:host --build-arg TORCH_INDEX=... .
#   docker build -f docker/Dockerfile -t streamer:cuda --build-arg FLAVOR=cuda .

# Any image with Python 3.11 or later, its venv module, and CA certificates.
ARG BASE=python:3.12-slim-bookworm

FROM ${BASE} AS build
ARG FLAVOR=host
ARG TORCH=torch
ARG TORCH_INDEX=
ARG PIP_CERT
ENV PATH=/opt/streamer/bin:$PATH PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
# torch alone at first, so that a wrong build is refused before its CUDA libraries are fetched.
RUN python3 -m venv /opt/streamer \
    && if [ "$FLAVOR" = slim ]; then exit 0; fi \
    && pip install --no-deps ${TORCH_INDEX:+--index-url "$TORCH_INDEX"} "$TORCH" \
    && cd /opt/streamer/lib/python3*/site-packages/torch \
    && built=$(python -I -c 'import runpy; print("cuda" if runpy.run_path("version.py")["cuda"] else "host")') \
    && if [ "$built" != "$FLAVOR" ]; then \
        echo "FLAVOR is $FLAVOR, but this torch is for $built: set TORCH_INDEX (docs/reference/deploy.md)" >&2; \
        exit 1; \
    fi \
    && rm -rf include test
COPY . /src
# The slim image has every dependency but torch, which only makes tensors and drives GPUs.
RUN extras=azure,crypto,gcs \
    && if [ "$FLAVOR" = cuda ]; then extras=$extras,cuda; fi \
    && if [ "$FLAVOR" = slim ]; then sed -i '/^ *"torch>=/d' /src/pyproject.toml; fi \
    && pip install ${TORCH_INDEX:+--extra-index-url "$TORCH_INDEX"} "/src[$extras]" \
    && if [ "$FLAVOR" = slim ]; then pip uninstall --yes pip setuptools; fi

FROM ${BASE}
COPY --from=build /opt/streamer /opt/streamer
# A new volume takes its owner from the folder that it covers.
RUN echo 'streamer:x:10001:10001::/nonexistent:/usr/sbin/nologin' >>/etc/passwd \
    && echo 'streamer:x:10001:' >>/etc/group \
    && install -d -o 10001 -g 10001 /run/streamer /var/cache/streamer
ENV PATH=/opt/streamer/bin:$PATH STREAMER_SOCKET=/run/streamer/attach.sock
# A number, so that the kubelet can tell that it is not root.
USER 10001:10001
EXPOSE 8470
ENTRYPOINT ["streamer"]
CMD ["serve"]
