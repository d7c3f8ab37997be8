"""Runs an http step."""

import json
from contextlib import suppress
from typing import Any
from urllib.parse import quote, urlencode

import httpx

from apps.engine.connectors import find_endpoint
from apps.engine.definition.http import HttpSpec
from apps.engine.errors import StepError
from apps.engine.job import Job, Result
from apps.engine.monitor import Activity
from apps.engine.outputs import MAX_OUTPUT_BYTES, limit_outputs, parse_json
from apps.engine.webclient import Call, WebClient

EXCERPT_CHARACTERS = 1000
BUSY_STATUSES = (408, 429, 502, 503, 504)


def run(spec: HttpSpec, job: Job) -> Result:
    monitor = job.monitor
    monitor.activity = Activity.SCRIPT
    client = _make_client(spec, job)
    call = _make_call(spec, client.locate(spec.url or spec.path))
    response = client.send(call)
    status = f"{response.status_code} {response.reason_phrase}".strip()
    monitor.log(f"{call.method} to {call.url.host}: {status}, {len(response.content):,} bytes.")
    if not (response.status_code in spec.expect if spec.expect else response.is_success):
        if excerpt := client.mask(response.text[:MAX_OUTPUT_BYTES])[:EXCERPT_CHARACTERS]:
            monitor.log(f"The answer begins: {excerpt}")
        advice = "Use the URL that it redirects to" if response.has_redirect_location else "See the log"
        message = f"{call.url.host} answered {status}. {advice}, or list that status in `expect`."
        raise StepError("http_status", message, transient=response.status_code in BUSY_STATUSES)
    outputs: dict[str, Any] = {"status": response.status_code}
    if len(response.content) > MAX_OUTPUT_BYTES:
        monitor.log(f"The answer is over {MAX_OUTPUT_BYTES // 1024} KB, so it is not kept as an output.")
        return Result(outputs)
    with suppress(ValueError):
        outputs["json"] = parse_json(response.text.removeprefix("\ufeff"), client.mask)
    if not isinstance(outputs.get("json"), dict | list):
        outputs["text"] = client.mask(response.text)
    return Result(limit_outputs(outputs, monitor))


def _make_client(spec: HttpSpec, job: Job) -> WebClient:
    if not spec.connection:
        return WebClient(job.access, job.monitor)
    endpoint = find_endpoint(job.endpoints, spec.connection)
    if not endpoint.is_web:
        message = f"Connection {endpoint.name} is no web service. Name an http or https connection here."
        raise StepError("bad_target", message)
    return WebClient(endpoint.access, job.monitor, endpoint)


def _make_call(spec: HttpSpec, url: httpx.URL) -> Call:
    if spec.query:
        added = urlencode(spec.query, doseq=True, quote_via=quote).encode()
        try:
            url = url.copy_with(query=b"&".join(filter(None, (url.query, added))))
        except httpx.InvalidURL:
            raise StepError("bad_url", "`query` is too long for a URL. Send it as `json`.") from None
    headers, content = {}, spec.body
    if spec.json_ is not None:
        headers["content-type"], content = "application/json", json.dumps(spec.json_)
    return Call(
        spec.method or ("GET" if content is None else "POST"),
        url,
        headers | {name.lower(): value for name, value in spec.headers.items()},
        (content or "").encode(),
        spec.wait_seconds,
        follow_redirects=not any(300 <= status < 400 for status in spec.expect),
    )
