//! Puts the credentials in `Authorization` in their usual spelling, so that no other gets a budget of its own.
//!
//! Each function gives `None` for a text that servers would read in different ways.

use std::borrow::Cow;

use base64::{
    Engine, alphabet,
    engine::{
        GeneralPurpose,
        general_purpose::{NO_PAD, STANDARD, URL_SAFE_NO_PAD},
    },
};
use http::{
    HeaderName,
    header::{AUTHORIZATION, PROXY_AUTHORIZATION},
};

/// Letter case means nothing in a scheme. These are spelled as their specifications and vendors do.
const SCHEMES: &str = "Bearer Basic Token Digest ApiKey Api-Key Key JWT DPoP OAuth Negotiate NTLM SSWS Bot \
                       AWS4-HMAC-SHA256 GNAP Hawk HOBA Mutual PrivateToken SharedKey Signature";

/// Most decoders ignore the spare bits of the last character.
const LENIENT: GeneralPurpose =
    GeneralPurpose::new(&alphabet::STANDARD, NO_PAD.with_decode_allow_trailing_bits(true));

/// The value of any header. Only the two that hold credentials change.
pub(super) fn header_value<'a>(name: &HeaderName, value: &'a [u8]) -> Option<Cow<'a, [u8]>> {
    let has_credentials = name == AUTHORIZATION || name == PROXY_AUTHORIZATION;
    if !has_credentials {
        return unpadded(value);
    }
    let Some((scheme, credentials)) = split(only_ascii(value)?) else { return Some(value.into()) };
    let usual = SCHEMES.split(' ').map(str::as_bytes).find(|usual| usual.eq_ignore_ascii_case(scheme));
    let credentials = match usual {
        Some(b"Basic") => basic(credentials)?,
        Some(b"Bearer" | b"DPoP" | b"JWT") => token(credentials)?,
        // This scheme may also have a list of parameters, such as `token="k", user="ann"`.
        Some(b"Token") if without_padding(credentials).is_some() => token(credentials)?,
        _ => credentials.into(),
    };
    Some([usual.unwrap_or(scheme), &credentials].join(&b' ').into())
}

/// The token in a value of the scheme `Bearer`. Under another scheme it is empty.
pub(super) fn bearer(value: &[u8]) -> Option<Cow<'_, [u8]>> {
    match split(only_ascii(value)?) {
        Some((scheme, credentials)) if scheme.eq_ignore_ascii_case(b"bearer") => token(credentials),
        _ => Some(Cow::default()),
    }
}

/// A bearer token. Passport reads one up to a space, and Rails without its quotes and up to a comma or a semicolon.
pub(super) fn token(text: &[u8]) -> Option<Cow<'_, [u8]>> {
    if text.iter().any(|byte| !byte.is_ascii_graphic() || b"\",;".contains(byte)) {
        return None;
    }
    let is_jwt = text.starts_with(b"eyJ") && text.iter().filter(|&&byte| byte == b'.').count() == 2;
    let Some(dot) = is_jwt.then(|| text.iter().rposition(|&byte| byte == b'.')).flatten() else {
        return Some(text.into());
    };
    // The signature covers the spelling of all but itself.
    let (signed, signature) = text.split_at(dot + 1);
    let signature = without_padding(signature)?;
    if !signature.iter().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(byte)) {
        return None;
    }
    Some([signed, URL_SAFE_NO_PAD.encode(decode(signature, true)).as_bytes()].concat().into())
}

/// A user and a password in base64. Some services take a bare key here, which is left as it is.
fn basic(text: &[u8]) -> Option<Cow<'_, [u8]>> {
    // Passport reads up to a space, and others read on.
    let digits = without_padding(text).filter(|digits| !digits.iter().any(u8::is_ascii_whitespace))?;
    let login = |reads_url_safe: bool| {
        let mut login = decode(digits, reads_url_safe);
        // A server that is written in C stops at a NUL.
        login.truncate(login.iter().position(|&byte| byte == 0).unwrap_or(login.len()));
        Some(login).filter(|login| login.contains(&b':') && !login.iter().any(u8::is_ascii_control))
    };
    match (login(true), login(false)) {
        (Some(one), Some(other)) if one != other => None,
        (Some(login), _) | (_, Some(login)) => Some(STANDARD.encode(login).into_bytes().into()),
        (None, None) => Some(text.into()),
    }
}

/// The grammar of credentials has no other bytes, and servers take some of the others for spaces.
fn only_ascii(value: &[u8]) -> Option<&[u8]> {
    value.is_ascii().then_some(value)
}

/// A value that has no space at either end. Applications trim the spaces of Unicode too, and those of Latin-1, which are not
/// valid UTF-8.
pub(super) fn unpadded(value: &[u8]) -> Option<Cow<'_, [u8]>> {
    let is_space = |character: char| character.is_whitespace() || character == '\u{feff}';
    let text = String::from_utf8_lossy(value);
    let is_latin_1 = matches!(text, Cow::Owned(_));
    let has_latin_1_space =
        || [value.first(), value.last()].into_iter().flatten().any(|&byte| is_space(byte.into()));
    let is_padded =
        text.starts_with(is_space) || text.ends_with(is_space) || is_latin_1 && has_latin_1_space();
    (!is_padded).then_some(value.into())
}

fn split(value: &[u8]) -> Option<(&[u8], &[u8])> {
    let (scheme, credentials) = value.split_at(value.iter().position(u8::is_ascii_whitespace)?);
    Some((scheme, credentials.trim_ascii()))
}

/// At padding in the middle, some decoders stop and others read on.
fn without_padding(text: &[u8]) -> Option<&[u8]> {
    let (digits, padding) = text.split_at(text.iter().position(|&byte| byte == b'=').unwrap_or(text.len()));
    padding.iter().all(|&byte| byte == b'=').then_some(digits)
}

/// Skips whatever is no digit, as Node, PHP, Python and Ruby do. To Node, `-` and `_` are digits.
fn decode(text: &[u8], reads_url_safe: bool) -> Vec<u8> {
    let digit = |&byte: &u8| match byte {
        b'-' => reads_url_safe.then_some(b'+'),
        b'_' => reads_url_safe.then_some(b'/'),
        _ => (byte.is_ascii_alphanumeric() || b"+/".contains(&byte)).then_some(byte),
    };
    let mut digits = Vec::from_iter(text.iter().filter_map(digit));
    // One digit alone is less than a byte.
    digits.truncate(digits.len() - usize::from(digits.len() % 4 == 1));
    LENIENT.decode(digits).unwrap_or_default()
}
