# This image has never been built. The archive that it holds is tested by `./run installs`.
FROM nvidia/cuda:13.0.1-devel-ubuntu24.04 AS build
RUN apt-get update && apt-get install -y --no-install-recommends ca-certificates python3-venv
COPY . /source
RUN mkdir /opt/treadle && tar -xf "$(/source/run archive)" -C /opt/treadle --strip-components=1

# The program needs only the driver, which the container runtime brings.
FROM ubuntu:24.04
RUN apt-get update && apt-get install -y --no-install-recommends ca-certificates \
    && rm -rf /var/lib/apt/lists/* && install -d -o ubuntu /models
COPY --from=build /opt/treadle /opt/treadle
ENV PATH=/opt/treadle/bin:$PATH HF_HOME=/models NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER ubuntu
EXPOSE 8000
ENTRYPOINT ["treadle"]
