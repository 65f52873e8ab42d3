//! What the documents of one response say about its cost.

use std::collections::BTreeMap;

use super::{
    json::{Value, Visitor, units},
    tokens::TokenReader,
};

#[derive(Default)]
pub(super) struct Costs {
    /// By the paths that limits settle by.
    fields: BTreeMap<String, Field>,
    pub(super) tokens: TokenReader,
    pub(super) whole_documents: u64,
}

#[derive(Default)]
struct Field {
    /// The greatest value in the document that is being read. It counts only if the document turns out to be whole.
    pending: Option<u64>,
    greatest: Option<u64>,
}

impl Costs {
    pub(super) fn looking_for<'a>(paths: impl Iterator<Item = &'a String>) -> Self {
        Self { fields: paths.map(|path| (path.clone(), Field::default())).collect(), ..Self::default() }
    }

    pub(super) fn at(&self, path: &str) -> Option<u64> {
        self.fields.get(path)?.greatest
    }
}

impl Visitor for Costs {
    fn value(&mut self, path: &str, value: Value<'_>) {
        if let Value::Number(number) = value
            && let Some(field) = self.fields.get_mut(path)
        {
            field.pending = field.pending.max(units(number));
        }
        self.tokens.value(path, value);
    }

    fn end_document(&mut self, is_whole: bool) {
        for field in self.fields.values_mut() {
            let pending = field.pending.take().filter(|_| is_whole);
            field.greatest = field.greatest.max(pending);
        }
        self.whole_documents += u64::from(is_whole);
        self.tokens.end_document(is_whole);
    }
}
