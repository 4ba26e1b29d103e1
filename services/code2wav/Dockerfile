# Build from the root of the checkout: docker build -f services/code2wav/Dockerfile .
ARG BASE_IMAGE=python:3.11-slim-bookworm
FROM ${BASE_IMAGE}

# Down to the group "stage", all four stages have the same steps, and so share one copy of torch.
ENV PATH=/opt/tutti/.venv/bin:$PATH PIP_NO_CACHE_DIR=1 TUTTI_HOST=0.0.0.0
# Mirrors. The steps below read them from the environment.
ARG APT_MIRROR
ARG PIP_INDEX_URL
ARG PIP_TRUSTED_HOST
ARG TORCH_INDEX_URL
WORKDIR /opt/tutti
COPY deploy/image/ ./
# The compiler stays: kernels are built at start, for the CPU or the card that the container finds.
RUN ./prepare.sh gcc libc6-dev make
ARG DEVICE=cpu
COPY Makefile ./
RUN make DEVICE=${DEVICE} .venv/torch-${DEVICE}
COPY pyproject.toml constraints.txt ./
RUN pip install -c constraints.txt --group stage $(case ${DEVICE} in (ascend*) echo --group ascend;; esac)

RUN pip install -c constraints.txt --group code2wav
COPY README.md ./
COPY tutti tutti
COPY runtime runtime
COPY services/code2wav services/code2wav
RUN pip install --no-deps .

ENV HF_HOME=/models MODELSCOPE_CACHE=/models/modelscope
USER 1000:1000
WORKDIR /home/tutti
EXPOSE 50063
ENTRYPOINT ["/opt/tutti/start.sh"]
CMD ["tutti", "stage", "code2wav"]
