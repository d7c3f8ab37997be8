# Build it from the repository's root: docker build --file docker/Dockerfile --tag towpath .
FROM python:3.11-slim-bookworm AS build
WORKDIR /source
COPY pyproject.toml constraints.txt README.md ./
COPY config config
COPY apps apps
COPY templates templates
COPY static static
RUN python -m venv /opt/towpath \
    && /opt/towpath/bin/pip install --no-cache-dir --constraint constraints.txt ".[clickhouse,s3,sftp]"

FROM python:3.11-slim-bookworm
# A new volume takes its owner and mode from the folder that it is mounted on.
RUN useradd --uid 10001 --user-group --home-dir /var/lib/towpath --shell /usr/sbin/nologin towpath \
    && install -d -o towpath -g towpath -m 700 /var/lib/towpath /var/lib/towpath/files /var/lib/towpath/tenants
COPY --from=build /opt/towpath /opt/towpath
ENV PATH=/opt/towpath/bin:$PATH TOWPATH_HOME=/var/lib/towpath PYTHONUNBUFFERED=1
USER 10001:10001
WORKDIR /var/lib/towpath
EXPOSE 8000
CMD ["towpath", "up", "--host", "0.0.0.0"]
