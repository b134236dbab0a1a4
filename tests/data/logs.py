"""Records of request logs, in the layouts that servers and gateways write."""

import json


def user(text):
    return {"role": "user", "content": text}


def assistant(text, **fields):
    return {"role": "assistant", "content": text, **fields}


def completion(text="At six.", finish_reason="stop", **fields):
    choice = {"index": 0, "message": assistant(text), "finish_reason": finish_reason}
    return {"object": "chat.completion", "choices": [choice], **fields}


def pair(asked="Tide?", said="At six.", created=None, **options):
    dated = {"id": f"chatcmpl-{asked}", "created": created} if created else {}
    return {
        "request": {"messages": [user(asked)], **options},
        "response": completion(said, **dated),
    }


def batch_input(name, asked):
    return {"custom_id": name, "method": "POST", "body": {"messages": [user(asked)]}}


def batch_output(name, said):
    response = {"status_code": 200, "body": completion(said)}
    return {"id": "batch_req_1", "custom_id": name, "response": response, "error": None}


def chunk(finish_reason=None, **delta):
    choice = {"index": 0, "delta": delta, "finish_reason": finish_reason}
    return {"object": "chat.completion.chunk", "choices": [choice]}


def write(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path
