//! Measures the text in a request to a language model, for an estimate of its input tokens.

use super::json::{Value, Visitor};

/// These fields hold images, files and settings, which the model does not read as text.
const NOT_TEXT: [&str; 11] = [
    "b64_json",
    "data",
    "encrypted_content",
    "file_data",
    "image_url",
    "model",
    "role",
    "signature",
    "thoughtSignature",
    "type",
    "url",
];

#[derive(Default)]
pub(super) struct Prompt {
    pub(super) text_bytes: u64,
}

impl Visitor for Prompt {
    fn value(&mut self, path: &str, value: Value<'_>) {
        let Value::Text(text) = value else { return };
        let field = path.rsplit('.').next().unwrap_or(path);
        // Base64, URLs and names have no spaces. So a client cannot hide a prompt in a field of such a name.
        if text.has_spaces || !NOT_TEXT.contains(&field) && !text.start.starts_with("data:image/") {
            self.text_bytes += text.length;
        }
    }

    fn end_document(&mut self, _is_whole: bool) {}
}
