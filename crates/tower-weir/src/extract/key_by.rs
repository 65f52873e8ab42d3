use std::{fmt, sync::Arc};

use futures_util::future::BoxFuture;
use http::{HeaderName, request::Parts};

use super::{
    found::Found,
    incoming::Incoming,
    lookup::{BoxError, Lookup, LookupResult},
    secret,
};
use crate::key::Key;

/// Finds a request's key. Implement it for an extractor that you want to name and reuse; for one
/// that is used once, [`KeyBy::from_fn`] is shorter.
///
/// ```
/// # use http::request::Parts;
/// # use tower_weir::{Key, KeyExtractor, Quota, Rule};
/// struct Host;
///
/// impl KeyExtractor for Host {
///     fn extract(&self, request: &Parts) -> Option<Key> {
///         Some(Key::id(request.headers.get("host")?.to_str().ok()?.to_lowercase()))
///     }
/// }
///
/// let rule = Rule::new("site", Quota::per_second(500)).key(Host);
/// ```
pub trait KeyExtractor: Send + Sync + 'static {
    /// The key, or `None` if the request has [none](crate::MissingKey).
    fn extract(&self, request: &Parts) -> Option<Key>;
}

/// Where a [`Rule`](crate::Rule) finds its key. Any [`KeyExtractor`] converts into one.
///
/// A client can make up a new header, token, query parameter or cookie for every request. Such a key
/// limits nothing unless it is authenticated before the layer, or a rule on the IP stands beside it.
///
/// A request that gives a header, token or query parameter twice, with different values, is
/// answered with 400. One that does so with a cookie is counted by its address.
#[derive(Clone, Default)]
pub struct KeyBy(Kind);

#[derive(Clone, Default)]
enum Kind {
    #[default]
    Ip,
    Global,
    Route,
    Header(HeaderName),
    Bearer,
    Query(String),
    Cookie(String),
    Tuple(Vec<KeyBy>),
    Closure(Arc<KeyFn>),
    Lookup(Lookup<Key>),
}

type KeyFn = dyn Fn(&Parts) -> Option<Key> + Send + Sync;

impl KeyBy {
    /// The [client's address](crate::ClientIp), as [`ClientIp::key`](crate::ClientIp::key). This is the default.
    pub fn ip() -> Self {
        Self(Kind::Ip)
    }

    /// [`Key::global`]: one budget for everybody.
    pub fn global() -> Self {
        Self(Kind::Global)
    }

    /// The route's template, as [`Key::route`]: the rule's own pattern that matched, or else axum's
    /// `MatchedPath`. The key is missing if there is neither.
    pub fn route() -> Self {
        Self(Kind::Route)
    }

    /// A header's value, as [`Key::secret`]. In `Authorization`, the scheme gets its usual spelling.
    pub fn header(name: HeaderName) -> Self {
        Self(Kind::Header(name))
    }

    /// The token in `Authorization: Bearer`, as [`Key::secret`].
    pub fn bearer() -> Self {
        Self(Kind::Bearer)
    }

    /// A query parameter's decoded value, as [`Key::secret`].
    pub fn query(name: impl Into<String>) -> Self {
        Self(Kind::Query(name.into()))
    }

    /// A cookie's decoded value, as [`Key::secret`].
    pub fn cookie(name: impl Into<String>) -> Self {
        Self(Kind::Cookie(name.into()))
    }

    /// A key made from a request extension, such as the user that authentication put there.
    ///
    /// ```
    /// # use tower_weir::{Key, KeyBy};
    /// #[derive(Clone)]
    /// struct User { id: u64 }
    ///
    /// let by_user = KeyBy::extension(|user: &User| Key::id(user.id));
    /// ```
    pub fn extension<T: Send + Sync + 'static>(key: impl Fn(&T) -> Key + Send + Sync + 'static) -> Self {
        Self::from_fn(move |request| request.extensions.get().map(&key))
    }

    /// Several keys together, as [`Key::tuple`]. It is missing if any part is. With no parts, everybody
    /// shares one budget.
    pub fn tuple(parts: impl IntoIterator<Item = KeyBy>) -> Self {
        let mut parts = Vec::from_iter(parts);
        if parts.len() == 1 { parts.remove(0) } else { Self(Kind::Tuple(parts)) }
    }

    /// A key that a closure finds.
    pub fn from_fn(key: impl Fn(&Parts) -> Option<Key> + Send + Sync + 'static) -> Self {
        Self(Kind::Closure(Arc::new(key)))
    }

    /// A key that an async closure looks up. If it fails, the rule's failure policy applies. The
    /// limiter's deadline does not cover it, so give it a timeout of its own.
    ///
    /// ```
    /// # use tower_weir::{Key, KeyBy};
    /// # async fn tenant_of(_: Option<http::HeaderValue>) -> std::io::Result<Option<u64>> { Ok(None) }
    /// let by_tenant = KeyBy::from_async_fn(|request| {
    ///     let token = request.headers.get("x-api-key").cloned();
    ///     async move { tenant_of(token).await.map(|tenant| tenant.map(Key::id)) }
    /// });
    /// ```
    pub fn from_async_fn<Fut, E>(key: impl Fn(&Parts) -> Fut + Send + Sync + 'static) -> Self
    where
        Fut: Future<Output = Result<Option<Key>, E>> + Send + 'static,
        E: Into<BoxError>,
    {
        Self(Kind::Lookup(Lookup::new(key)))
    }

    pub(crate) fn has_lookups(&self) -> bool {
        match &self.0 {
            Kind::Lookup(_) => true,
            Kind::Tuple(all) => all.iter().any(Self::has_lookups),
            _ => false,
        }
    }

    /// Starts the async lookups, in the order in which [`find`](Self::find) takes their results.
    pub(crate) fn start_lookups(&self, parts: &Parts) -> Vec<BoxFuture<'static, LookupResult<Key>>> {
        match &self.0 {
            Kind::Lookup(lookup) => vec![lookup.start(parts)],
            Kind::Tuple(all) => all.iter().flat_map(|part| part.start_lookups(parts)).collect(),
            _ => Vec::new(),
        }
    }

    /// `pattern` is the rule's path pattern that matched.
    pub(crate) fn find(
        &self,
        request: &Incoming<'_>,
        pattern: Option<&str>,
        looked_up: &mut std::vec::IntoIter<LookupResult<Key>>,
    ) -> Found {
        let parts = request.parts;
        match &self.0 {
            Kind::Ip => request.ip_key().map_or(Found::NoPeer, Found::Key),
            Kind::Global => Found::Key(Key::global()),
            Kind::Route => pattern.or_else(|| matched_path(parts)).map(Key::route).into(),
            Kind::Header(name) => secret::header(parts, name),
            Kind::Bearer => secret::bearer(parts),
            Kind::Query(name) => secret::query(parts, name),
            Kind::Cookie(name) => secret::cookie(parts, name),
            Kind::Closure(key) => key(parts).into(),
            Kind::Lookup(_) => match looked_up.next() {
                Some(Ok(key)) => key.into(),
                Some(Err(error)) => Found::LookupFailed(error),
                None => Found::Missing,
            },
            Kind::Tuple(all) => {
                Found::tuple(all.iter().map(|part| part.find(request, pattern, looked_up)).collect())
            }
        }
    }

    /// The key for values as a person would type them, one for each part that needs one.
    pub(crate) fn read(
        &self,
        values: &mut dyn Iterator<Item = &str>,
        ip_key: &dyn Fn(&str) -> Option<Key>,
    ) -> Option<Key> {
        Some(match &self.0 {
            Kind::Ip => ip_key(values.next()?)?,
            Kind::Global => Key::global(),
            Kind::Route => Key::route(values.next()?),
            Kind::Header(name) => Key::secret(secret::header_value(name, values.next()?.as_bytes())),
            Kind::Bearer | Kind::Query(_) | Kind::Cookie(_) => Key::secret(values.next()?),
            Kind::Closure(_) | Kind::Lookup(_) => return None,
            Kind::Tuple(all) => {
                Key::tuple(all.iter().map(|by| by.read(values, ip_key)).collect::<Option<Vec<_>>>()?)
            }
        })
    }

    #[cfg(feature = "toml")]
    pub(crate) fn is_tuple(&self) -> bool {
        matches!(self.0, Kind::Tuple(_))
    }

    /// The headers that the key is read from.
    pub(crate) fn headers(&self) -> Vec<&HeaderName> {
        match &self.0 {
            Kind::Header(name) => vec![name],
            Kind::Tuple(all) => all.iter().flat_map(Self::headers).collect(),
            _ => Vec::new(),
        }
    }

    pub(crate) fn can_be_missing(&self) -> bool {
        match &self.0 {
            Kind::Ip | Kind::Global => false,
            Kind::Tuple(all) => all.iter().any(Self::can_be_missing),
            _ => true,
        }
    }
}

/// The template that axum routed by. The raw path would not do, as every URL would get a budget of its own.
#[cfg_attr(not(feature = "axum"), allow(unused_variables))]
fn matched_path(parts: &Parts) -> Option<&str> {
    #[cfg(feature = "axum")]
    return parts.extensions.get().map(axum::extract::MatchedPath::as_str);
    #[cfg(not(feature = "axum"))]
    None
}

impl<T: KeyExtractor> From<T> for KeyBy {
    fn from(extractor: T) -> Self {
        Self::from_fn(move |request| extractor.extract(request))
    }
}

/// A constant key.
impl KeyExtractor for Key {
    fn extract(&self, _: &Parts) -> Option<Key> {
        Some(self.clone())
    }
}

/// As the rules file writes it.
impl fmt::Display for KeyBy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0 {
            Kind::Ip => f.write_str("ip"),
            Kind::Global => f.write_str("global"),
            Kind::Route => f.write_str("route"),
            Kind::Header(name) => write!(f, "header:{name}"),
            Kind::Bearer => f.write_str("bearer"),
            Kind::Query(name) => write!(f, "query:{name}"),
            Kind::Cookie(name) => write!(f, "cookie:{name}"),
            Kind::Closure(_) | Kind::Lookup(_) => f.write_str("custom"),
            Kind::Tuple(all) => {
                write!(f, "[{}]", all.iter().map(Self::to_string).collect::<Vec<_>>().join(", "))
            }
        }
    }
}

impl fmt::Debug for KeyBy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "KeyBy({self})")
    }
}
