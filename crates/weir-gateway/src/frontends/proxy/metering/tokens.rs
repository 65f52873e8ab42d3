//! Reads the counts of tokens in responses of OpenAI, Anthropic and Gemini.
//!
//! The providers use different paths, so one reader knows them all and needs no setting. Every count in a stream is a running
//! total, so each keeps its greatest value.

use tower_weir::internal::Prices;

use super::json::{Value, Visitor, units};

/// An estimate takes this many bytes of text for a token.
const BYTES_PER_TOKEN: u64 = 4;

#[derive(Clone, Copy, Default)]
pub(super) struct Tokens {
    /// The input that was not read from the cache.
    input: u64,
    cached: u64,
    output: u64,
}

impl Tokens {
    pub(super) fn cost(self, prices: Prices) -> u64 {
        let parts = [(self.input, prices.input), (self.cached, prices.cached), (self.output, prices.output)];
        parts.into_iter().map(|(tokens, price)| tokens.saturating_mul(price)).fold(0, u64::saturating_add)
    }
}

#[derive(Clone, Copy)]
enum Count {
    Input,
    /// OpenAI and Gemini count these tokens in `Input` too.
    CachedInInput,
    /// Anthropic counts these apart from `Input`.
    CacheReads,
    CacheWrites,
    Output,
    /// Gemini counts these apart from `Output`.
    Thoughts,
    /// Gemini counts these apart from `Input`.
    ToolInput,
}

#[derive(Clone, Copy, Default)]
struct Counts([Option<u64>; 7]);

impl Counts {
    fn raise(&mut self, count: Count, tokens: u64) {
        self.0[count as usize] = self.0[count as usize].max(Some(tokens));
    }

    fn merge(&mut self, other: Self) {
        for (own, other) in self.0.iter_mut().zip(other.0) {
            *own = other.max(*own);
        }
    }

    fn get(self, count: Count) -> u64 {
        self.0[count as usize].unwrap_or(0)
    }

    fn has(self, count: Count) -> bool {
        self.0[count as usize].is_some()
    }

    fn is_empty(self) -> bool {
        self.0.iter().all(Option::is_none)
    }
}

/// What one document has said so far.
#[derive(Default)]
struct Document {
    counts: Counts,
    /// Its counts are from the start of an Anthropic stream.
    is_start: bool,
    /// It says why the generation has ended.
    is_finished: bool,
    has_text: bool,
    has_choices_list: bool,
    has_choice: bool,
    /// The length of a `delta` in OpenAI's responses, which is no text if the event is for audio.
    delta_bytes: u64,
    is_audio: bool,
}

/// Whether the counts so far cover the whole generation.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Coverage {
    #[default]
    Partial,
    /// They came with the latest text, so they do if the response ends there.
    SoFar,
    Final,
}

#[derive(Default)]
pub(super) struct TokenReader {
    document: Document,
    counts: Counts,
    coverage: Coverage,
    text_bytes: u64,
    /// Whether the last document was OpenAI's extra event, which has usage and an empty list of choices.
    saw_usage_event: bool,
}

impl TokenReader {
    /// The tokens of the whole generation, if the response has given them.
    pub(super) fn exact(&self, has_ended_well: bool) -> Option<Tokens> {
        let is_final = self.coverage == Coverage::Final || self.coverage == Coverage::SoFar && has_ended_well;
        is_final.then(|| self.reported())
    }

    /// For each count, the greater of what was reported and an estimate from the text.
    pub(super) fn estimate(&self, prompt_bytes: u64) -> Tokens {
        let Tokens { input, cached, output } = self.reported();
        let prompt = prompt_bytes.div_ceil(BYTES_PER_TOKEN);
        let text = self.text_bytes.div_ceil(BYTES_PER_TOKEN);
        Tokens { input: input.max(prompt.saturating_sub(cached)), cached, output: output.max(text) }
    }

    /// Whether the response has any generated text, or any count.
    pub(super) fn has_generation(&self) -> bool {
        self.text_bytes > 0 || !self.counts.is_empty()
    }

    /// Whether the document that is being read is known not to be OpenAI's extra event.
    pub(super) fn is_in_ordinary_event(&self) -> bool {
        self.document.has_choice
    }

    /// Whether OpenAI's extra event has been read since this was last called.
    pub(super) fn take_usage_event(&mut self) -> bool {
        std::mem::take(&mut self.saw_usage_event)
    }

    fn reported(&self) -> Tokens {
        let get = |count| self.counts.get(count);
        let cached_in_input = get(Count::CachedInInput).min(get(Count::Input));
        // A service that translates Anthropic's answers into OpenAI's format can give the cached tokens in both ways.
        let is_translated = self.counts.has(Count::CachedInInput);
        let [reads, writes] =
            [Count::CacheReads, Count::CacheWrites].map(|count| if is_translated { 0 } else { get(count) });
        Tokens {
            input: get(Count::Input) - cached_in_input + writes + get(Count::ToolInput),
            cached: cached_in_input + reads,
            output: get(Count::Output) + get(Count::Thoughts),
        }
    }

    fn add_text(&mut self, bytes: u64) {
        if bytes > 0 {
            self.text_bytes += bytes;
            self.document.has_text = true;
            self.coverage = Coverage::Partial;
        }
    }
}

impl Visitor for TokenReader {
    fn value(&mut self, path: &str, value: Value<'_>) {
        let document = &mut self.document;
        match (path, value) {
            (_, Value::Number(number)) => {
                if let Some((count, tokens)) = count_at(path).zip(units(number)) {
                    document.counts.raise(count, tokens);
                    document.is_start |= path.starts_with("message.");
                }
            }
            ("choices", Value::List) => document.has_choices_list = true,
            ("choices", Value::Object) => document.has_choice = true,
            ("type", Value::Text(text)) => document.is_audio = text.start.ends_with("audio.delta"),
            ("delta", Value::Text(text)) => document.delta_bytes = text.length,
            ("choices.finish_reason" | "candidates.finishReason" | "stop_reason", Value::Text(text)) => {
                document.is_finished |= text.length > 0;
            }
            (_, Value::Text(text)) if is_generated_text(path) => self.add_text(text.length),
            _ => {}
        }
    }

    fn end_document(&mut self, is_whole: bool) {
        if !self.document.is_audio {
            self.add_text(self.document.delta_bytes);
        }
        let document = std::mem::take(&mut self.document);
        if !is_whole || document.counts.is_empty() {
            return;
        }
        self.counts.merge(document.counts);
        self.saw_usage_event = document.has_choices_list && !document.has_choice;
        // Embeddings have no output. Any other response must count the text that it has sent.
        let covers_text = document.counts.has(Count::Output) || self.text_bytes == 0;
        if covers_text && !document.is_start {
            self.coverage = if document.is_finished || !document.has_text && !document.has_choice {
                Coverage::Final
            } else {
                Coverage::SoFar
            };
        }
    }
}

fn count_at(path: &str) -> Option<Count> {
    let usages = ["usage.", "response.usage.", "message.usage.", "usageMetadata."];
    Some(match usages.into_iter().find_map(|usage| path.strip_prefix(usage))? {
        "prompt_tokens" | "input_tokens" | "promptTokenCount" => Count::Input,
        "prompt_tokens_details.cached_tokens"
        | "input_tokens_details.cached_tokens"
        | "cachedContentTokenCount" => Count::CachedInInput,
        "cache_read_input_tokens" => Count::CacheReads,
        "cache_creation_input_tokens" => Count::CacheWrites,
        "completion_tokens" | "output_tokens" | "candidatesTokenCount" => Count::Output,
        "thoughtsTokenCount" => Count::Thoughts,
        "toolUsePromptTokenCount" => Count::ToolInput,
        _ => return None,
    })
}

/// The last events of OpenAI's responses repeat the text of the earlier ones, so their paths are not here.
fn is_generated_text(path: &str) -> bool {
    let in_choice =
        ["choices.delta.", "choices.message."].into_iter().find_map(|start| path.strip_prefix(start));
    match in_choice {
        Some(field) => matches!(
            field,
            "content"
                | "refusal"
                | "reasoning"
                | "reasoning_content"
                | "audio.transcript"
                | "tool_calls.function.arguments"
                | "tool_calls.custom.input"
                | "function_call.arguments"
        ),
        None => {
            let is_tool_input = path.starts_with("content.input.")
                || path.starts_with("candidates.content.parts.functionCall.");
            is_tool_input
                || matches!(
                    path,
                    "choices.text"
                        | "output.content.text"
                        | "output.arguments"
                        | "delta.text"
                        | "delta.partial_json"
                        | "delta.thinking"
                        | "content.text"
                        | "content.thinking"
                        | "candidates.content.parts.text"
                )
        }
    }
}
