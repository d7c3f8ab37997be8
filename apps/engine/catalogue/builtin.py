"""The kinds of connection that come with Towpath."""

from dataclasses import replace
from functools import partial

from apps.engine.catalogue.kind import MODES, Kind, Part

CA_CERTIFICATE = Part(
    "ca_certificate",
    "CA certificate",
    help="In PEM form, for a server whose certificate a private authority signed.",
    pattern="-----BEGIN CERTIFICATE-----",
)
VIA = Part(
    "via",
    "SSH bastion",
    is_line=True,
    help="Such as ssh://user@host:22. The connection's own host and port are then as the bastion sees them.",
)
_of_bastion = partial(Part, needs=VIA.name)
BASTION_PARTS = (
    VIA,
    _of_bastion("via_host_key", "Bastion's host key", help="What ssh-keyscan prints, or its fingerprint."),
    _of_bastion("via_private_key", "Bastion's private key", secret=True, pattern="PRIVATE KEY-----"),
    Part("via_passphrase", "Bastion's passphrase", secret=True, is_password=True, needs="via_private_key"),
    _of_bastion("via_password", "Bastion's password", secret=True, is_password=True, help="If it takes one."),
)
SECONDS = "[1-9][0-9]?"
TABLES = ("table", "query")
BY_ROWS = ("column", "runs", "deletions")

_database = partial(Kind, sources=TABLES, target="table", modes=MODES, incremental=BY_ROWS, sql=True)
_file_store = partial(
    Kind,
    category="files",
    sources=("path",),
    target="path",
    modes=("append", "replace"),
    incremental=("column", "files"),
    rehearsal=True,
)

POSTGRESQL = _database(
    schemes=("postgresql", "postgres"),
    title="PostgreSQL",
    example="postgresql://user:password@host:5432/database",
    connector="apps.engine.connectors.postgresql.database:PostgreSQL",
    port=5432,
    options={
        "sslmode": "disable|allow|prefer|require|verify-ca|verify-full",
        "channel_binding": "disable|prefer|require",
        "connect_timeout": SECONDS,
    },
    parts=(CA_CERTIFICATE, *BASTION_PARTS),
    alter=True,
    rehearsal=True,
)
MYSQL = _database(
    schemes=("mysql", "mariadb"),
    title="MySQL or MariaDB",
    example="mysql://user:password@host:3306/database",
    connector="apps.engine.connectors.mysql.database:MySQL",
    port=3306,
    options={"sslmode": "disable|prefer|require|verify-ca|verify-full", "connect_timeout": SECONDS},
    reasons={"rehearsal": "New tables, new columns and AUTO_INCREMENT do not roll back there."},
    alter=True,
    alter_commits=True,
    parts=(CA_CERTIFICATE, *BASTION_PARTS),
)
SQLITE = _database(
    schemes=("sqlite", "sqlite3"),
    title="SQLite",
    example="sqlite:////absolute/path/file.db",
    connector="apps.engine.connectors.sqlite.database:SQLite",
    address="file",
    alter=True,
    rehearsal=True,
)
DUCKDB = _database(
    schemes=("duckdb",),
    title="DuckDB",
    example="duckdb:////absolute/path/file.duckdb",
    connector="apps.engine.connectors.duckdb.database:DuckDB",
    address="file",
    site_admins_only=True,
    alter=True,
    rehearsal=True,
)
CLICKHOUSE = Kind(
    schemes=("clickhouse",),
    title="ClickHouse",
    example="clickhouse://user:password@host:8123/database",
    connector="apps.engine.connectors.clickhouse.database:ClickHouse",
    port=8123,
    options={"secure": "true|false"},
    parts=(CA_CERTIFICATE,),
    modules=("clickhouse_connect",),
    extra="clickhouse",
    sources=TABLES,
    target="table",
    modes=("append", "replace"),
    incremental=BY_ROWS,
    sql=True,
    alter=True,
    alter_commits=True,
    reasons={"merge": "It cannot update rows as one write. Append to a ReplacingMergeTree table instead."},
)
FOLDER = _file_store(
    schemes=("file",),
    title="Folder",
    example="file:///absolute/folder",
    connector="apps.engine.connectors.folder:Folder",
    address="folder",
)
S3 = _file_store(
    schemes=("s3",),
    title="S3",
    example="s3://access-key:secret-key@host/bucket/folder",
    connector="apps.engine.connectors.s3.store:S3",
    address="remote_folder",
    port=443,
    options={"region": "[a-z0-9-]+", "secure": "true|false"},
    parts=(CA_CERTIFICATE,),
    modules=("boto3",),
    extra="s3",
    labels={"database": "Bucket and folder", "username": "Access key", "password": "Secret key"},
)
SFTP = _file_store(
    schemes=("sftp",),
    title="SFTP",
    example="sftp://user:password@host:22/folder",
    connector="apps.engine.connectors.sftp.store:SFTP",
    address="remote_folder",
    port=22,
    parts=(
        Part("host_key", "Host key", help="The server's public key, or its SHA256: fingerprint."),
        Part("private_key", "Private key", secret=True, pattern="PRIVATE KEY-----"),
        Part(
            "passphrase",
            "Passphrase",
            secret=True,
            is_password=True,
            help="Of the private key, if it has one.",
        ),
        *BASTION_PARTS,
    ),
    modules=("paramiko",),
    extra="sftp",
)
OAUTH_PARTS = (
    Part("client_id", "Client ID", is_line=True),
    Part("client_secret", "Client secret", secret=True, is_line=True),
    Part(
        "refresh_token",
        "Refresh token",
        secret=True,
        is_line=True,
        help="One that nothing else uses. Without one, the grant is client credentials.",
    ),
    Part("scope", "Scope", is_line=True, help="Separate several with spaces."),
    Part("token_parameters", "Token parameters", help="One a line, such as audience=orders."),
)
WEB_PARTS = (
    Part("secret_headers", "Secret headers", secret=True, help="One a line, such as X-Api-Key: abc."),
    Part("token_url", "Token URL", is_line=True, help="For OAuth 2, in the place of a password."),
    *(replace(part, needs="token_url") for part in OAUTH_PARTS),
)
HTTPS = Kind(
    schemes=("https",),
    title="Web service",
    example="https://user:password@host/base/path",
    connector="apps.engine.connectors.web.service:WebService",
    category="other",
    address="web",
    port=443,
    options={"header": "[A-Za-z][A-Za-z0-9_-]*", "client_auth": "basic|body"},
    parts=(CA_CERTIFICATE, *WEB_PARTS),
    labels={"password": "Password or token"},
    sources=("path", "http"),
    incremental=("column",),
)
HTTP = replace(
    HTTPS,
    schemes=("http",),
    title="Web service without TLS",
    example="http://host:8080/base/path",
    port=80,
    parts=WEB_PARTS,
)
SINGER = Kind(
    schemes=("singer",),
    title="Singer tap",
    example="singer://tap-name",
    connector="apps.engine.connectors.singer.source:TapSource",
    category="other",
    address="tap",
    parts=(Part("settings", "Settings", secret=True, help="The tap's config, as a JSON object."),),
    sources=("stream",),
    incremental=("state",),
)
# The portal stores these files.
UPLOADS = Kind(
    schemes=("uploads",),
    title="Uploads",
    example="",
    connector="apps.engine.connectors.uploads:UploadStore",
    category="files",
    sources=("path",),
    incremental=("column", "files"),
)
# Any other database is read through its SQLAlchemy dialect.
SQLALCHEMY = Kind(
    schemes=("sqlalchemy",),
    title="Another database",
    example="sqlalchemy+dialect+driver://user:password@host:1234/database",
    connector="apps.engine.connectors.alchemy.source:AlchemySource",
    # A third-party driver connects by itself, where the guard cannot follow.
    site_admins_only=True,
    options={
        "driver": "[A-Za-z][A-Za-z0-9 +]*",
        "Encrypt": "yes|no|strict",
        "TrustServerCertificate": "yes|no",
        "sslmode": "disable|prefer|require|verify-ca|verify-full",
    },
    parts=BASTION_PARTS,
    sources=TABLES,
    incremental=BY_ROWS,
)
SQL_SERVER = replace(
    SQLALCHEMY,
    schemes=("mssql",),
    title="SQL Server",
    example="mssql://user:password@host:1433/database",
    port=1433,
    options={"encryption": "off|request|require"},
    modules=("pymssql",),
)
ORACLE = replace(
    SQL_SERVER,
    schemes=("oracle",),
    title="Oracle",
    example="oracle://user:password@host:1521/service",
    port=1521,
    options={},
    modules=("oracledb",),
)

KINDS = (
    POSTGRESQL,
    MYSQL,
    SQLITE,
    DUCKDB,
    CLICKHOUSE,
    SQL_SERVER,
    ORACLE,
    SQLALCHEMY,
    FOLDER,
    S3,
    SFTP,
    HTTPS,
    HTTP,
    SINGER,
    UPLOADS,
)
