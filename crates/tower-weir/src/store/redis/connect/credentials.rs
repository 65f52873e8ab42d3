//! Credentials, which are asked for at each connect so that they can rotate.

use std::{fmt, path::PathBuf, sync::Arc};

use futures_util::future::BoxFuture;
use redis::RedisConnectionInfo;

/// A password, with or without a user. See [`RedisConfig::credentials_async_fn`](crate::RedisConfig::credentials_async_fn).
#[derive(Clone)]
pub struct Credentials {
    username: Option<String>,
    password: String,
}

impl Credentials {
    /// The password of this ACL user.
    pub fn new(username: impl Into<String>, password: impl Into<String>) -> Self {
        Self { username: Some(username.into()), password: password.into() }
    }

    /// The password of the user that is set elsewhere, or else of the default user.
    pub fn password(password: impl Into<String>) -> Self {
        Self { username: None, password: password.into() }
    }

    pub(super) fn apply_to(&self, login: &RedisConnectionInfo) -> RedisConnectionInfo {
        replace(login, self.username.as_deref(), Some(&self.password))
    }
}

/// Leaves out the password.
impl fmt::Debug for Credentials {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Credentials").field("username", &self.username).finish_non_exhaustive()
    }
}

/// Gives the credentials of the moment, or says why it cannot.
pub(super) type Provider = Arc<dyn Fn() -> BoxFuture<'static, Result<Credentials, String>> + Send + Sync>;

pub(super) fn from_file(path: PathBuf) -> Provider {
    Arc::new(move || {
        let path = path.clone();
        let read = move || match std::fs::read_to_string(&path) {
            Ok(password) => Ok(Credentials::password(password)),
            Err(error) => Err(format!("cannot read {}: {error}", path.display())),
        };
        Box::pin(async {
            tokio::task::spawn_blocking(read).await.unwrap_or_else(|error| Err(error.to_string()))
        })
    })
}

/// `login` with these credentials. One that is blank is no credential, as an empty variable gives that.
pub(crate) fn replace(
    login: &RedisConnectionInfo,
    username: Option<&str>,
    password: Option<&str>,
) -> RedisConnectionInfo {
    let is_given = |text: &&str| !text.trim().is_empty();
    let username = username.filter(is_given).or(login.username().filter(is_given));
    // The client skips AUTH unless it has a password, so a `nopass` user keeps even a blank one.
    let blank =
        password.or(login.password()).filter(|_| username.is_some_and(|name| name.trim() != "default"));
    let password = password.filter(is_given).or(login.password().filter(is_given)).or(blank);

    let mut new = RedisConnectionInfo::default().set_db(login.db()).set_protocol(login.protocol());
    if let Some(username) = username {
        new = new.set_username(username.trim());
    }
    if let Some(password) = password {
        new = new.set_password(password);
    }
    new.set_skip_set_lib_name()
}

/// `login` without the line end or byte-order mark that a secret's file adds, if its password has any.
pub(super) fn trimmed(login: &RedisConnectionInfo) -> Option<RedisConnectionInfo> {
    let password = login.password()?;
    let trimmed = password.trim_start_matches('\u{feff}').trim();
    (trimmed != password).then(|| login.clone().set_password(trimmed))
}
