"""A seller's side of the gateway: the customers' plans, the mails, and a toy model with OpenAI's chat API.

It needs only Python's standard library. In the model, a token is a word.
"""

import hmac
import itertools
import json
import os
from collections.abc import Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

Json = dict[str, Any]

PLAN_TOKEN = os.environ.get("PLAN_TOKEN", "example-plan-token")
PROVIDER_KEY = os.environ.get("PROVIDER_KEY", "example-provider-key")
MAX_TOKENS = 10_000

# A real service reads these from its database.
PLANS: dict[str, Json] = {
    "sk-acme": {"ids": {"org": "acme"}, "rates": {"requests": "600/min", "tokens": "1000000/month overage 200000"}},
    "sk-hobby": {"ids": {"org": "hobby"}, "rates": {"tokens": "2000/month"}},
}

# The gateway sends an event again until it gets a 2xx, so the same id can come twice.
mailed: set[str] = set()


def plan(request: Json) -> Json:
    return PLANS.get(request["key"], {"valid": False})


def threshold(event: Json) -> Json:
    if event["id"] not in mailed:
        mailed.add(event["id"])
        print(f"mail: {event['customer']} has used {event['percent']}% of {event['amount']} tokens", flush=True)
    return {}


def generate(request: Json) -> tuple[list[str], Json]:
    """Repeats the prompt's words. Returns them, and the usage."""
    prompt = [word for message in request["messages"] for word in message["content"].split()]
    length = min(int(request.get("max_tokens", 20)), MAX_TOKENS)
    words = [word + " " for word in itertools.islice(itertools.cycle(prompt), length)]
    usage = {"prompt_tokens": len(prompt), "completion_tokens": len(words), "total_tokens": len(prompt) + len(words)}
    return words, usage


def completion(request: Json) -> Json:
    words, usage = generate(request)
    choice = {"index": 0, "message": {"role": "assistant", "content": "".join(words)}, "finish_reason": "length"}
    return {"object": "chat.completion", "choices": [choice], "usage": usage}


def chunks(request: Json) -> Iterator[Json]:
    words, usage = generate(request)
    for word in words:
        yield {"choices": [{"index": 0, "delta": {"content": word}, "finish_reason": None}]}
    yield {"choices": [{"index": 0, "delta": {}, "finish_reason": "length"}]}
    if request.get("stream_options", {}).get("include_usage"):
        yield {"choices": [], "usage": usage}


class Handler(BaseHTTPRequestHandler):
    # Customers reach this server through the gateway, so each route checks that its caller has the right secret.
    ROUTES = {
        "/internal/plan": (PLAN_TOKEN, plan),
        "/internal/threshold": (PLAN_TOKEN, threshold),
        "/v1/chat/completions": (PROVIDER_KEY, completion),
    }

    def do_POST(self) -> None:
        body = self.rfile.read(int(self.headers.get("content-length", 0)))
        if self.path not in self.ROUTES:
            return self.reply(404, {"error": {"message": "there is no such route"}})
        secret, respond = self.ROUTES[self.path]
        if not hmac.compare_digest(self.headers.get("authorization", "").encode(), f"Bearer {secret}".encode()):
            return self.reply(403, {"error": {"message": "this route is not for you"}})
        try:
            request = json.loads(body)
            if respond is completion and request.get("stream"):
                return self.stream(list(chunks(request)))
            return self.reply(200, respond(request))
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            return self.reply(400, {"error": {"message": f"the request is malformed: {error!r}"}})

    def reply(self, status: int, body: Json) -> None:
        self.start(status, "application/json")
        self.wfile.write(json.dumps(body).encode() + b"\n")

    def stream(self, events: list[Json]) -> None:
        self.start(200, "text/event-stream")
        for event in events:
            self.wfile.write(f"data: {json.dumps({'object': 'chat.completion.chunk', **event})}\n\n".encode())
        self.wfile.write(b"data: [DONE]\n\n")

    def start(self, status: int, content_type: str) -> None:
        self.send_response_only(status)
        self.send_header("content-type", content_type)
        self.end_headers()


if __name__ == "__main__":
    ThreadingHTTPServer(("127.0.0.1", int(os.environ.get("SERVICE_PORT", 3000))), Handler).serve_forever()
