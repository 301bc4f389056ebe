FROM python:3.11-slim

# Decode compiles its kernels on first use, and so does Triton. curl is for health checks.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends curl gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/*

ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1 PIP_ROOT_USER_ACTION=ignore

# torch has a layer of its own, so that a change to Headrace does not download it again.
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
RUN pip install --index-url "$TORCH_INDEX" torch==2.13.0

COPY . /src
RUN pip install "/src[server,otel]" && rm -rf /src

# A new volume takes its owner from the folder that it is mounted on.
RUN useradd --create-home --uid 10001 headrace \
    && install --directory --owner headrace --group headrace /home/headrace/.cache
USER 10001
WORKDIR /home/headrace
COPY examples/smollm2-tools.jinja examples/

ENTRYPOINT ["headrace"]
CMD ["--help"]
