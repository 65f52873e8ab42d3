//! Responses in each provider's format. All report 100 input tokens, 30 more from the cache, and 50 output tokens.

use http::{Response, Uri};
use serde_json::{Value, json};

pub(super) const PRICES: &str = "settle = 'llm'\nprices = { input = 2, cached = 1, output = 10 }";
pub(super) const COST: u64 = 2 * 100 + 30 + 10 * 50;
/// The text has 24 bytes, so it is estimated at 6 tokens. It looks like usage, to mislead a reader that is careless.
pub(super) const WORDS: [&str; 3] = ["\"usage\":{", "é😀 ", LAST_WORD];
pub(super) const LAST_WORD: &str = "finished";

pub(super) fn respond(uri: &Uri, request: &str) -> Response<String> {
    let request: Value = request.parse().unwrap_or_default();
    let (path, streams) = (uri.path(), request["stream"] == true);
    let (whole, events) = match path.rsplit(['/', ':']).next().unwrap() {
        "completions" => chat(path.contains("chat"), request["stream_options"]["include_usage"] == true),
        "responses" => responses(),
        "messages" => anthropic(),
        "generateContent" => (gemini().0, Vec::new()),
        "streamGenerateContent" if uri.query() == Some("alt=sse") => return stream(&gemini().1),
        "streamGenerateContent" => (gemini().1.into(), Vec::new()),
        "embeddings" => {
            let data = json!([{ "object": "embedding", "index": 0, "embedding": [0.5, -1e-3] }]);
            (
                json!({ "object": "list", "data": data, "usage": { "prompt_tokens": 100, "total_tokens": 100 } }),
                Vec::new(),
            )
        }
        "count_tokens" => (json!({ "input_tokens": 100 }), Vec::new()),
        _ => (json!({ "object": "list", "data": [] }), Vec::new()),
    };
    if streams {
        return stream(&events);
    }
    let body = serde_json::to_string_pretty(&whole).unwrap();
    Response::builder().header("content-type", "application/json").body(body).unwrap()
}

fn stream(events: &[Value]) -> Response<String> {
    let text = |event: &Value| match (event.as_str(), event["type"].as_str()) {
        (Some(word), _) => format!("data: {word}\n\n"),
        (_, Some(name)) => format!("event: {name}\ndata: {event}\n\n"),
        _ => format!("data: {event}\n\n"),
    };
    let body = ": hello\n\n".to_owned() + &events.iter().map(text).collect::<String>();
    Response::builder().header("content-type", "text/event-stream").body(body).unwrap()
}

fn chat(is_chat: bool, has_usage: bool) -> (Value, Vec<Value>) {
    let usage = json!({
        "prompt_tokens": 130, "completion_tokens": 50, "total_tokens": 180,
        "prompt_tokens_details": { "cached_tokens": 30 }, "completion_tokens_details": { "reasoning_tokens": 20 },
    });
    let choice = |field: &str, text: &str, reason: Value| match is_chat {
        true => {
            json!([{ "index": 0, field: { "role": "assistant", "content": text }, "finish_reason": reason }])
        }
        false => json!([{ "index": 0, "text": text, "finish_reason": reason }]),
    };
    // Azure starts with an event that has no choices, and no usage.
    let mut events = vec![json!({ "id": "", "choices": [], "prompt_filter_results": [] })];
    events.extend(WORDS.map(|word| json!({ "id": "c", "choices": choice("delta", word, Value::Null) })));
    events.push(json!({ "id": "c", "choices": choice("delta", "", "stop".into()) }));
    events.extend(has_usage.then(|| json!({ "id": "c", "choices": [], "usage": usage })));
    events.push("[DONE]".into());
    (
        json!({ "id": "c", "choices": choice("message", &WORDS.concat(), "stop".into()), "usage": usage }),
        events,
    )
}

fn responses() -> (Value, Vec<Value>) {
    let text = json!([{ "type": "output_text", "text": WORDS.concat(), "annotations": [] }]);
    let whole = json!({
        "id": "resp_1", "status": "completed", "output": [{ "type": "message", "role": "assistant", "content": text }],
        "usage": { "input_tokens": 130, "input_tokens_details": { "cached_tokens": 30 }, "output_tokens": 50, "total_tokens": 180 },
    });
    let mut events = vec![
        json!({ "type": "response.created", "response": { "id": "resp_1", "output": [], "usage": null } }),
    ];
    events.push(json!({ "type": "response.audio.delta", "delta": "UklGRiQAAABXQVZF" }));
    events.extend(WORDS.map(|word| json!({ "type": "response.output_text.delta", "delta": word })));
    events.push(json!({ "type": "response.completed", "response": whole }));
    (whole, events)
}

fn anthropic() -> (Value, Vec<Value>) {
    let message = |content: Value, reason: Value, output: u64| {
        let usage = json!({ "input_tokens": 60, "cache_creation_input_tokens": 40, "cache_read_input_tokens": 30, "output_tokens": output });
        json!({ "id": "m", "type": "message", "role": "assistant", "content": content, "stop_reason": reason, "usage": usage })
    };
    let mut events = vec![
        json!({ "type": "message_start", "message": message(json!([]), Value::Null, 1) }),
        json!({ "type": "content_block_start", "index": 0, "content_block": { "type": "text", "text": "" } }),
    ];
    let delta = |word| json!({ "type": "content_block_delta", "index": 0, "delta": { "type": "text_delta", "text": word } });
    events.extend(WORDS.map(delta));
    events.push(json!({ "type": "content_block_stop", "index": 0 }));
    events.push(json!({ "type": "message_delta", "delta": { "stop_reason": "end_turn" }, "usage": { "output_tokens": 50 } }));
    events.push(json!({ "type": "message_stop" }));
    (message(json!([{ "type": "text", "text": WORDS.concat() }]), "end_turn".into(), 50), events)
}

fn gemini() -> (Value, Vec<Value>) {
    let piece = |text: &str| {
        let usage = json!({ "promptTokenCount": 130, "cachedContentTokenCount": 30 });
        json!({ "candidates": [{ "content": { "parts": [{ "text": text }] } }], "usageMetadata": usage })
    };
    let last = |text: &str| {
        let mut last = piece(text);
        last["candidates"][0]["finishReason"] = "STOP".into();
        last["usageMetadata"]["candidatesTokenCount"] = 35.into();
        last["usageMetadata"]["thoughtsTokenCount"] = 15.into();
        last
    };
    (last(&WORDS.concat()), WORDS.map(piece).into_iter().chain([last("")]).collect())
}
