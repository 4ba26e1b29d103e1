# Build from the root of the checkout: docker build -f gateway/Dockerfile .
ARG BASE_IMAGE=python:3.11-slim-bookworm
FROM ${BASE_IMAGE}

ENV PATH=/opt/tutti/.venv/bin:$PATH PIP_NO_CACHE_DIR=1 TUTTI_HOST=0.0.0.0
# Mirrors. The steps below read them from the environment.
ARG PIP_INDEX_URL
ARG PIP_TRUSTED_HOST
WORKDIR /opt/tutti
COPY deploy/image/prepare.sh ./
RUN ./prepare.sh
COPY pyproject.toml constraints.txt ./
RUN pip install -c constraints.txt --group gateway \
    && pip install -c constraints.txt --no-deps --group voice-activity

COPY README.md ./
COPY tutti tutti
COPY gateway gateway
RUN pip install --no-deps .

ENV HF_HOME=/models MODELSCOPE_CACHE=/models/modelscope
USER 1000:1000
WORKDIR /home/tutti
EXPOSE 8000 8000/udp 50051
CMD ["tutti", "gateway"]
