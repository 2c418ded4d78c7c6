FROM python:3.11-slim AS build
WORKDIR /src
COPY requirements.txt ./
RUN python -m venv --without-pip /opt/proxy \
 && python -m pip --python /opt/proxy install --no-cache-dir --require-hashes --only-binary :all: -r requirements.txt
COPY pyproject.toml README.md ./
COPY proxy proxy
RUN python -m pip --python /opt/proxy install --no-cache-dir --no-deps .

FROM python:3.11-slim
COPY --from=build /opt/proxy /opt/proxy
# For the default SQLite store. With a shared store the proxy writes no file.
RUN install -d -o 10001 -g 10001 -m 700 /data
ENV PATH=/opt/proxy/bin:$PATH \
    XDG_STATE_HOME=/data \
    COMPACTION_PROXY_HOST=0.0.0.0 \
    COMPACTION_PROXY_ADMIN_HOST=0.0.0.0
USER 10001:10001
EXPOSE 8700 8701
ENTRYPOINT ["compaction-proxy"]
CMD ["serve"]
