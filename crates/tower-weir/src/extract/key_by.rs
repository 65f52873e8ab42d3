use std::{fmt, sync::Arc};

use futures_util::future::BoxFuture;
use http::{HeaderName, request::Parts};

use super::{
    found::Found,
    lookup::{BoxError, Lookup},
};
use crate::model::Key;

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
#[diagnostic::on_unimplemented(
    message = "`{Self}` does not say where a request's key is",
    label = "expected a `KeyBy`, a `Key` or a `KeyExtractor`",
    note = "for a closure, write `KeyBy::from_fn(|request| ..)`",
    note = "for a header, write `KeyBy::header(name)`; for an axum extractor, `KeyBy::extractor(state, |user: &User| ..)`"
)]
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
/// answered with 400. One that does so with a cookie is charged under each value, up to four.
#[derive(Clone, Default)]
pub struct KeyBy(pub(super) Kind);

#[derive(Clone, Default)]
pub(super) enum Kind {
    #[default]
    Ip,
    Global,
    Route,
    Host,
    PathParameter(String),
    PathSecret(String),
    HeaderId(HeaderName),
    Header(HeaderName),
    Bearer,
    Query(String),
    Cookie(String),
    /// An id in the plan that the gateway has looked up.
    #[cfg_attr(not(feature = "toml"), allow(dead_code))]
    PlanId(String),
    Tuple(Vec<KeyBy>),
    Extension {
        type_name: &'static str,
        key: Arc<KeyFn>,
    },
    Closure(Arc<KeyFn>),
    Lookup(Lookup<Key>),
    #[cfg_attr(not(feature = "axum"), allow(dead_code))]
    Extractor(Arc<dyn Extract>),
}

/// A source of keys that first has to change the request.
pub(super) trait Extract: Send + Sync {
    fn run<'a>(&'a self, request: &'a mut Parts) -> BoxFuture<'a, ()>;

    fn find(&self, request: &Parts) -> Found;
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

    /// The host, without letter case, port or final dot, as [`Key::id`].
    pub fn host() -> Self {
        Self(Kind::Host)
    }

    /// A parameter of the rule's own path pattern, such as `room` in `/rooms/{room}`. It is decoded and put in lower
    /// case, and a number loses its leading zeros, so that no other spelling gets another budget. It is a [`Key::id`].
    pub fn path_parameter(name: impl Into<String>) -> Self {
        Self(Kind::PathParameter(name.into()))
    }

    /// The same for a parameter that is a secret, such as `token` in `/hooks/{token}`, as [`Key::secret`].
    pub fn path_secret(name: impl Into<String>) -> Self {
        Self(Kind::PathSecret(name.into()))
    }

    /// The value of a header that is no secret, such as a tenant's name. As [`Key::id`], it stays readable.
    pub fn header_id(name: HeaderName) -> Self {
        Self(Kind::HeaderId(name))
    }

    /// A header's value, as [`Key::secret`]. In `Authorization`, the credentials get their usual spelling.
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

    /// A key made from a request extension, such as the user that authentication put there. The layer that
    /// inserts it must run before the rate limit.
    ///
    /// ```
    /// # use tower_weir::{Key, KeyBy};
    /// #[derive(Clone)]
    /// struct User { id: u64 }
    ///
    /// let by_user = KeyBy::extension(|user: &User| Key::id(user.id));
    /// ```
    pub fn extension<T: Send + Sync + 'static>(key: impl Fn(&T) -> Key + Send + Sync + 'static) -> Self {
        let key = Arc::new(move |request: &Parts| request.extensions.get().map(&key));
        Self(Kind::Extension { type_name: std::any::type_name::<T>(), key })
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

    /// A key that an async closure looks up. If it fails, the rule's failure policy applies, so a bad token
    /// must not be an error: give `Ok(None)`, or use `KeyBy::extractor`. It has failed too if it takes over
    /// [2 s](crate::Rule::lookup_timeout).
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

    #[cfg(feature = "axum")]
    pub(super) fn from_extract(extractor: Arc<dyn Extract>) -> Self {
        Self(Kind::Extractor(extractor))
    }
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
            Kind::Host => f.write_str("host"),
            Kind::PathParameter(name) => write!(f, "path:{name}"),
            Kind::PathSecret(name) => write!(f, "path-secret:{name}"),
            Kind::HeaderId(name) => write!(f, "id:{name}"),
            Kind::Header(name) => write!(f, "header:{name}"),
            Kind::Bearer => f.write_str("bearer"),
            Kind::Query(name) => write!(f, "query:{name}"),
            Kind::Cookie(name) => write!(f, "cookie:{name}"),
            Kind::PlanId(name) => write!(f, "lookup:{name}"),
            Kind::Extension { .. } | Kind::Closure(_) | Kind::Lookup(_) | Kind::Extractor(_) => {
                f.write_str("custom")
            }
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
