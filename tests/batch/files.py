"""Writes the input of batch jobs, and reads their output."""

import json

SYSTEM = "Answer in one short sentence. "


def row(name, url, **body):
    return {"custom_id": name, "method": "POST", "url": url, "body": body}


def chat(number, **body):
    messages = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": f"What follows {number}?"}]
    return row(f"row-{number}", "/v1/chat/completions", **{"messages": messages, "max_tokens": 12} | body)


def write(path, rows):
    path.write_bytes(b"".join((one if isinstance(one, bytes) else json.dumps(one).encode()) + b"\n" for one in rows))


def read(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def answers(path):
    return [(result["custom_id"], result["response"]["body"]["choices"]) for result in read(path)]
