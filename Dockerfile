# PyTorch's wheels bring the CUDA 13.0 libraries, so the small `base` image is enough. Any Debian or
# Ubuntu image with Python 3.11 or 3.12 in its archive can stand in for it.
ARG BASE_IMAGE=docker.io/nvidia/cuda:13.0.3-base-ubuntu24.04
FROM ${BASE_IMAGE}

# `--compile` builds its kernels with g++, against Python's headers, and prunelab its own with gcc.
# Archives drop old versions of a package, so pins here would break the build within months.
# hadolint ignore=DL3008
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends \
        ca-certificates g++ python3 python3-dev python3-venv \
    && rm -rf /var/lib/apt/lists/*

COPY requirements.txt /opt/prunelab/
RUN python3 -m venv /opt/venv \
    && /opt/venv/bin/pip install --no-cache-dir --no-deps --requirement /opt/prunelab/requirements.txt

COPY . /opt/prunelab/
# The package is installed too, so that a user's script can import it from any folder.
RUN /opt/venv/bin/pip install --no-cache-dir --no-deps --no-build-isolation /opt/prunelab

# The folders are open to all, so that `--user "$(id -u)"` works too.
RUN useradd --uid 10001 --no-create-home --home-dir /workspace prunelab \
    && chmod -R a+rX /opt/prunelab \
    && install -d -m 1777 /workspace /workspace/data /workspace/runs /workspace/reports

# PyTorch asks for the user's name, which an arbitrary uid has only through USER.
ENV PATH=/opt/venv/bin:$PATH \
    HOME=/workspace \
    USER=prunelab \
    PRUNELAB_CACHE=/workspace/runs/.cache
USER 10001
WORKDIR /workspace
VOLUME ["/workspace/data", "/workspace/runs", "/workspace/reports"]
ENTRYPOINT ["python", "/opt/prunelab/main.py"]
CMD ["sweep", "/opt/prunelab/experiments/paper/schedules_digits.yaml", "--report", "reports/demo"]
