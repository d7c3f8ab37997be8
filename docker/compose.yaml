# Run ./make-env first. docs/deploying.md has the steps.
name: towpath

x-towpath: &towpath
  build:
    context: ..
    dockerfile: docker/Dockerfile
  init: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  # Any other setting in .env reaches Towpath too.
  env_file: .env
  environment:
    DATABASE_URL: postgresql://towpath:${POSTGRES_PASSWORD:?run docker/make-env}@db:5432/towpath
    REDIS_URL: redis://:${REDIS_PASSWORD:?run docker/make-env}@redis:6379/0
    SECRET_KEY: ${SECRET_KEY:?run docker/make-env}
    TOWPATH_ENCRYPTION_KEYS: ${TOWPATH_ENCRYPTION_KEYS:?run docker/make-env}
    TOWPATH_FILES_URL: ${TOWPATH_FILES_URL:-file:///var/lib/towpath/files}
    TOWPATH_LOG_FORMAT: ${TOWPATH_LOG_FORMAT:-json}
  volumes:
    - files:/var/lib/towpath/files
    # Empty, unless an embedded site that kept databases for its tenants has moved here.
    - tenants:/var/lib/towpath/tenants

x-service: &service
  <<: *towpath
  restart: unless-stopped
  # Longer than TOWPATH_SHUTDOWN_SECONDS and the four seconds that handing work back may take.
  stop_grace_period: 20s
  depends_on:
    migrate: {condition: service_completed_successfully}

x-checking: &checking
  interval: 30s
  timeout: 15s
  retries: 3
  start_period: 60s

services:
  web:
    <<: *service
    command: [towpath, web, --host, 0.0.0.0, --port, "8000"]
    ports: ["127.0.0.1:${TOWPATH_PORT:-8000}:8000"]
    healthcheck:
      <<: *checking
      test: [CMD, towpath, health, web, --port, "8000"]

  worker:
    <<: *service
    command: [towpath, worker, --concurrency, "${TOWPATH_CONCURRENCY:-4}"]
    healthcheck:
      <<: *checking
      test: [CMD, towpath, health, worker]

  beat:
    <<: *service
    command: [towpath, beat]
    healthcheck:
      <<: *checking
      test: [CMD, towpath, health, beat]

  migrate:
    <<: *towpath
    command: [towpath, migrate]
    depends_on:
      db: {condition: service_healthy}
      redis: {condition: service_healthy}

  db:
    image: postgres:15
    restart: unless-stopped
    shm_size: 256mb
    environment:
      POSTGRES_USER: towpath
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?run docker/make-env}
    volumes: ["database:/var/lib/postgresql/data"]
    healthcheck:
      # Over TCP, since the server that first sets the database up listens only on a socket.
      test: [CMD, pg_isready, --host, 127.0.0.1, --port, "5432", --username, towpath]
      interval: 5s
      retries: 12

  redis:
    image: redis:7
    restart: unless-stopped
    # Its messages are only hints, so it keeps nothing on disk.
    command: [redis-server, --port, "6379", --save, "", --requirepass, "${REDIS_PASSWORD:?run docker/make-env}"]
    environment:
      REDISCLI_AUTH: ${REDIS_PASSWORD:?run docker/make-env}
    healthcheck:
      test: [CMD, redis-cli, -e, -p, "6379", ping]
      interval: 5s
      retries: 12

volumes:
  database:
  files:
  tenants:
