"""A Singer tap that does what the script.json in its folder says, and notes each call in calls.jsonl."""

# It starts very often, so it imports little.
# ruff: noqa: PTH116, PTH123, RUF007
import json
import os
import signal
import sys
import time

with open("script.json") as file:
    script = json.load(file)
arguments = sys.argv[1:]
paths = {option: path for option, path in zip(arguments, arguments[1:], strict=False) if path[0] == "/"}
call = {"arguments": arguments, "pid": os.getpid(), "environment": dict(os.environ), "paths": paths}
for option, path in paths.items():
    with open(path) as file:
        call[option[2:]] = file.read()
call["modes"] = [os.stat(path).st_mode & 0o777 for path in paths.values()]

signal.signal(signal.SIGTERM, lambda *_: os._exit(0))  # as singer-sdk does
if "--discover" not in arguments and script["then"] == "hang" and not os.fork():
    os.setsid()
    time.sleep(600)
    sys.exit()
with open("calls.jsonl", "a") as file:
    print(json.dumps(call), file=file)
if script["rewrite"]:
    with open(paths["--config"], "w") as file:
        json.dump(json.loads(call["config"]) | script["rewrite"], file)
if "--discover" in arguments:
    sys.stdout.write(script["catalog"])
    sys.exit()
sys.stderr.write(script["log"])
sys.stderr.flush()
for _ in range(10**9 if script["then"] == "repeat" else 1):
    sys.stdout.buffer.write(script["output"].encode(errors="surrogateescape"))
    sys.stdout.flush()
if script["then"] in ("hang", "wait"):
    time.sleep(600)
if script["then"] == "die":
    os.kill(os.getpid(), 9)
sys.exit(script["then"])
