# From the repository's root: docker build -f examples/docker/Dockerfile -t ringlet .

FROM python:3.11 AS build
# pytorch.org's selector gives an index for each kind of GPU, and a much smaller one for CPUs.
ARG TORCH_INDEX_URL=""
RUN python -m venv /opt/ringlet
COPY constraints.txt /source/
RUN /opt/ringlet/bin/pip install --no-cache-dir ${TORCH_INDEX_URL:+--index-url "$TORCH_INDEX_URL"} \
    "$(grep '^torch==' /source/constraints.txt)"
COPY . /source
RUN RINGLET_REQUIRE_CORE=1 /opt/ringlet/bin/pip install --no-cache-dir --constraint /source/constraints.txt /source

FROM python:3.11-slim
COPY --from=build /opt/ringlet /opt/ringlet
RUN useradd --system --create-home --home-dir /data ringlet
USER ringlet
ENV PATH=/opt/ringlet/bin:$PATH RINGLET_HOME=/data
VOLUME /data
EXPOSE 7464 7465 7565
HEALTHCHECK --start-period=60s CMD ["python", "-c", "import urllib.request as r; r.urlopen('http://127.0.0.1:7464/health')"]
ENTRYPOINT ["ringlet"]
CMD ["serve"]
