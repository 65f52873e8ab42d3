//! Whose budget a request draws on.

use std::{
    fmt::{self, Write},
    net::{IpAddr, Ipv4Addr},
};

use arrayvec::ArrayString;
use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};
use ipnet::{IpNet, Ipv4Net, Ipv6Net};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, PercentEncode, percent_encode};
use sha2::{Digest, Sha256};

use super::error::ConfigError;

/// Keys that would be longer are hashed. This is part of the state format.
pub(super) const LONGEST: usize = 60;
const HASH_BYTES: usize = 24;
/// How many leading bits of an address make one client.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Prefixes {
    pub(crate) ipv4: u8,
    pub(crate) ipv6: u8,
}

impl Prefixes {
    /// One subscriber usually holds a whole /64.
    pub(crate) const USUAL: Self = Self { ipv4: 32, ipv6: 64 };
}

/// Whose budget a request draws on.
///
/// Keys of different kinds never collide, whatever their text. `Display` shows the form that is
/// stored in Redis, which is safe to log: secrets and long identities appear only as hashes.
///
/// ```
/// # use tower_weir::Key;
/// let ip = Key::ip([203, 0, 113, 7]);
/// assert_ne!(ip, Key::id("203.0.113.7"));
/// assert_eq!(Key::tuple([Key::id("alice"), ip]).to_string(), "(id:alice,ip:203.0.113.7)");
/// ```
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Key(ArrayString<LONGEST>);

impl Key {
    /// A client address. An IPv6 address stands for its /64, and one that carries an IPv4
    /// address, mapped or through NAT64 or Teredo, for that. For another prefix length, see [`ClientIp::key`](crate::ClientIp::key).
    pub fn ip(address: impl Into<IpAddr>) -> Self {
        Self::network(address.into(), Prefixes::USUAL)
    }

    /// A user, a tenant, or anything else whose name may be seen in Redis and in logs.
    pub fn id(id: impl fmt::Display) -> Self {
        Self::new(format_args!("id:{}", escape(&id.to_string())))
    }

    /// An API key, a token or a cookie. Only its hash is kept.
    ///
    /// The header, bearer, query and cookie extractors all make this kind of key.
    pub fn secret(secret: impl AsRef<[u8]>) -> Self {
        Self::new(format_args!("s:{}", digest(secret.as_ref())))
    }

    /// A route template, such as `/users/{id}`.
    pub fn route(template: &str) -> Self {
        Self::new(format_args!("route:{}", escape(template)))
    }

    /// The one key that everybody shares.
    pub fn global() -> Self {
        Self::new(format_args!("global"))
    }

    /// Several keys together, in order: each combination has its own budget. One key alone is itself.
    pub fn tuple(keys: impl IntoIterator<Item = Key>) -> Self {
        let keys: Vec<Key> = keys.into_iter().collect();
        if let [only] = &keys[..] {
            return only.clone();
        }
        let parts: Vec<&str> = keys.iter().map(Key::as_str).collect();
        Self::new(format_args!("({})", parts.join(",")))
    }

    /// The key that `Display`, the log and `weir top` show as this `text`.
    ///
    /// # Errors
    ///
    /// If no key looks like that.
    pub fn from_stored(text: &str) -> Result<Self, ConfigError> {
        let has_kind = match text.split_once(':') {
            _ if text.starts_with('(') => text.ends_with(')'),
            Some(("s" | "h", hash)) => {
                URL_SAFE_NO_PAD.decode(hash).is_ok_and(|bytes| bytes.len() == HASH_BYTES)
            }
            Some((kind, _)) => ["ip", "id", "route"].contains(&kind),
            None => text == "global",
        };
        let is_plain = text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.@/%:(),".contains(&byte));
        let key = ArrayString::from(text).ok().filter(|_| is_plain && has_kind);
        // The text may be a secret that was given by mistake, so it is not quoted.
        key.map(Self).ok_or_else(|| {
            ConfigError::new(
                "that is no stored key; copy one as it is shown, such as id:acme or ip:203.0.113.7",
            )
        })
    }

    pub(crate) fn network(address: IpAddr, prefixes: Prefixes) -> Self {
        match embedded_ipv4(address).map_or(address, IpAddr::V4) {
            IpAddr::V4(address) if prefixes.ipv4 < 32 => Self::new(format_args!(
                "ip:{}",
                Ipv4Net::new(address, prefixes.ipv4).unwrap_or(address.into()).trunc()
            )),
            // This is the usual key, so it skips the formatter, which would take a twentieth of a request's time.
            IpAddr::V4(address) => {
                let mut text = ArrayString::new();
                text.push_str("ip");
                for (before, octet) in [':', '.', '.', '.'].into_iter().zip(address.octets()) {
                    text.push(before);
                    for place in [100, 10] {
                        if octet >= place {
                            text.push(char::from(b'0' + octet / place % 10));
                        }
                    }
                    text.push(char::from(b'0' + octet % 10));
                }
                Self(text)
            }
            IpAddr::V6(address) => {
                // A local NAT64 prefix hides each IPv4 client in an address of its own, at a place that we cannot know.
                let is_local_nat64 = address.segments()[..3] == [0x64, 0xff9b, 1];
                let ipv6_prefix = if is_local_nat64 { 128 } else { prefixes.ipv6 };
                let network = Ipv6Net::new(address, ipv6_prefix).unwrap_or_else(|_| address.into());
                Self::new(format_args!("ip:{}", network.trunc()))
            }
        }
    }

    /// The addresses and networks in the key, unless it is so long that it was hashed.
    pub(crate) fn networks(&self) -> impl Iterator<Item = IpNet> {
        let texts = self.0.split(['(', ',', ')']).filter_map(|part| part.strip_prefix("ip:"));
        texts.filter_map(|text| text.parse().ok().or_else(|| text.parse::<IpAddr>().ok().map(IpNet::from)))
    }

    /// The stored form: never empty, and free of braces.
    pub(crate) fn as_str(&self) -> &str {
        &self.0
    }

    fn new(text: fmt::Arguments<'_>) -> Self {
        let mut short = ArrayString::new();
        match short.write_fmt(text) {
            Ok(()) => Self(short),
            Err(_) => Self::new(format_args!("h:{}", digest(text.to_string().as_bytes()))),
        }
    }
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl fmt::Debug for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Key({self})")
    }
}

/// The IPv4 client that an IPv6 address stands for: mapped, behind NAT64's well-known prefix, or in a
/// Teredo tunnel. Such clients share one /64 that says nothing about them.
pub(crate) fn embedded_ipv4(address: IpAddr) -> Option<Ipv4Addr> {
    let IpAddr::V6(address) = address else { return None };
    let last_bits = address.to_bits() as u32;
    match address.segments() {
        [0, 0, 0, 0, 0, 0xffff, ..] | [0x64, 0xff9b, 0, 0, 0, 0, ..] => Some(last_bits.into()),
        [0x2001, 0, ..] => Some((!last_bits).into()),
        _ => None,
    }
}

/// `text` without anything that could pass for a separator or a hash tag.
pub(crate) fn escape(text: &str) -> PercentEncode<'_> {
    const UNSAFE: &AsciiSet =
        &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.').remove(b'@').remove(b'/');
    percent_encode(text.as_bytes(), UNSAFE)
}

/// The first 192 bits of SHA-256, as 32 characters.
pub(crate) fn digest(bytes: &[u8]) -> String {
    URL_SAFE_NO_PAD.encode(&Sha256::digest(bytes)[..HASH_BYTES])
}
