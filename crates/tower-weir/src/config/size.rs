//! Refuses a file that would take too much memory to parse. It is only read through, and nothing is kept.

use toml_parser::{Source, lexer::TokenKind};

pub(super) const MAX_LIMITS: usize = 10_000;
/// The parser takes about 100 bytes for each token, and over a kilobyte for each table.
const MAX_TOKENS: usize = 2_000_000;
const MAX_TABLES: usize = 100_000;

const FIX: &str = "keep long lists of keys in your application, or in live overrides";

/// An error has the offset at which the text becomes too much.
pub(super) fn check(text: &str) -> Result<(), (usize, String)> {
    let mut tables = 0;
    let mut limits = 0;
    let mut starts_line = true;
    for (count, token) in Source::new(text).lex().enumerate() {
        let kind = token.kind();
        let at = token.span().start();
        let is_header = starts_line && kind == TokenKind::LeftSquareBracket;
        // Each dot in a key opens a table.
        tables += usize::from(is_header || matches!(kind, TokenKind::LeftCurlyBracket | TokenKind::Dot));
        limits += usize::from(is_header && text.get(at..).is_some_and(|rest| rest.starts_with("[[limit]]")));
        starts_line = kind == TokenKind::Newline || starts_line && kind == TokenKind::Whitespace;
        if limits > MAX_LIMITS {
            return Err((at, too_many_limits()));
        } else if tables > MAX_TABLES {
            return Err((at, format!("the file has over {MAX_TABLES} tables; {FIX}")));
        } else if count >= MAX_TOKENS {
            return Err((at, format!("the file has over {MAX_TOKENS} words, signs and line ends; {FIX}")));
        }
    }
    Ok(())
}

pub(super) fn too_many_limits() -> String {
    format!(
        "there are over {MAX_LIMITS} limits; use `overrides` for single keys, and several `paths` in one limit"
    )
}
