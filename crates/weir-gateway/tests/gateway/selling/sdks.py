"""Calls the gateway as customers would. Each call has a key of its own, so that its bill can be read."""

import sys

import anthropic
import openai

ADDRESS, TEXT = sys.argv[1:]
MESSAGES = [{"role": "user", "content": "Hi"}]


def client(package, key, way=""):
    options = dict(api_key=key, default_headers={"x-mock": way}, max_retries=0)
    if package is openai:
        return openai.OpenAI(base_url=f"http://{ADDRESS}/v1", **options)
    return anthropic.Anthropic(base_url=f"http://{ADDRESS}", **options)


def chat(way):
    create = client(openai, f"key-chat-{way}", way).chat.completions.create
    if way == "plain":
        yield create(model="m", messages=MESSAGES).choices[0].message.content
        return
    with create(model="m", messages=MESSAGES, stream=True) as stream:
        next(stream)  # Azure's first event has no choice.
        for event in stream:
            yield event.choices[0].delta.content  # This fails on an event for the usage.


def responses(way):
    create = client(openai, f"key-responses-{way}", way).responses.create
    if way == "plain":
        yield create(model="m", input="Hi").output_text
        return
    with create(model="m", input="Hi", stream=True) as stream:
        yield from (event.delta for event in stream if event.type == "response.output_text.delta")


def messages(way):
    api = client(anthropic, f"key-messages-{way}", way).messages
    if way == "plain":
        yield api.create(model="m", max_tokens=99, messages=MESSAGES).content[0].text
        return
    with api.stream(model="m", max_tokens=99, messages=MESSAGES) as stream:
        yield from stream.text_stream


def status_of(call):
    try:
        call()
    except (openai.APIStatusError, anthropic.APIStatusError) as error:
        return error.status_code


for api in chat, responses, messages:
    for way in "plain", "whole", "bytes":
        assert "".join(api(way)) == TEXT, (api, way)
    for way in "pause", "hang", "break":
        pieces, text = api(way), ""
        while text != TEXT:
            text += next(pieces)
        if way == "break":
            try:
                list(pieces)
            except Exception:
                continue
            raise AssertionError(f"{api} took a broken stream for a whole one")
        pieces.close()

options = dict(model="m", messages=MESSAGES, stream=True, stream_options={"include_usage": True})
assert list(client(openai, "key-usage").chat.completions.create(**options))[-1].usage.total_tokens == 180
assert client(openai, "key-free").models.list().data == []
assert client(anthropic, "key-free").messages.count_tokens(model="m", messages=MESSAGES).input_tokens == 100
assert status_of(lambda: client(openai, "key-free").embeddings.create(model="m", input="Hi")) == 402
assert status_of(lambda: client(anthropic, "wrong").models.list()) == 401
print("done")
