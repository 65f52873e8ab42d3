//! Redis URLs, as people and other tools write them.

use redis::{ConnectionInfo, IntoConnectionInfo};

use crate::model::{ConfigError, Diagnostic, Place, quote};

const USUAL_FORMS: &str = "write \"redis://user:password@host:6379/0\", \"rediss://host:6380\" or \
                           \"unix:///run/redis.sock\", with any / ? # @ in the password percent-encoded";

/// Reads `text` and its options. What is ignored is added to the `warnings`.
pub(crate) fn parse(text: &str, warnings: &mut Vec<Diagnostic>) -> Result<ConnectionInfo, ConfigError> {
    let text = text.trim();
    let invalid = |problem: &str| {
        ConfigError::invalid("Redis URL", &redacted(text), format!("{problem}; {USUAL_FORMS}"))
    };
    if let Some(problem) = known_mistake(text) {
        return Err(invalid(problem));
    }
    let mut url = redis::parse_redis_url(text).ok_or_else(|| invalid("it is not a Redis URL"))?;
    let options: Vec<(String, String)> = url.query_pairs().into_owned().collect();
    let option = |names: &[&str]| {
        let named = options.iter().rfind(|(name, _)| names.contains(&name.to_ascii_lowercase().as_str()));
        named.map(|(_, value)| value.as_str())
    };
    let mut ignore = |what: String| {
        warnings.push(Diagnostic::warning(
            Place::Everything,
            format!("the Redis URL {}: {what}", quote(&redacted(text))),
        ))
    };

    let is_tcp = !url.scheme().ends_with("unix");
    let mut is_tls = matches!(url.scheme(), "rediss" | "valkeys");
    match option(TLS).map(str::to_ascii_lowercase).as_deref() {
        None => {}
        Some("true" | "1" | "yes" | "on" | "") if is_tcp => is_tls |= url.set_scheme("rediss").is_ok(),
        Some("false" | "0" | "no" | "off") if !is_tls => {}
        Some(_) => {
            ignore("its `ssl` or `tls` option is ignored; rediss:// is TLS, and redis:// is not".to_owned())
        }
    }
    if is_tls && !cfg!(feature = "tls") {
        return Err(invalid("TLS needs tower-weir's `tls` feature"));
    }
    if !is_tls && url.fragment().is_some() {
        ignore("what follows # is ignored; in a password, write # as %23".to_owned());
    }
    for (name, value) in &options {
        let is_known =
            [TLS, DATABASE, USERNAME, PASSWORD].concat().contains(&name.to_ascii_lowercase().as_str());
        // Text with no value may be the end of a password, and so may any that an @ follows. Neither is shown.
        let shown = match (value.is_empty(), url.query().is_some_and(|query| query.contains('@'))) {
            (true, _) => "without a value".to_owned(),
            (false, true) => "that Weir does not know".to_owned(),
            (false, false) => quote(name),
        };
        if !is_known && name != "protocol" {
            ignore(format!(
                "its option {shown} is ignored; Weir reads ssl, db, username, password and protocol"
            ));
        }
    }

    let has_database = is_tcp && !url.path().trim_matches('/').is_empty();
    let info = url.into_connection_info().map_err(|error| {
        // The client's text goes on with its own name for the error, and may quote a value.
        let text = error.to_string();
        invalid(text.split(" - ").next().unwrap_or(&text))
    })?;
    // A value in the URL's own place for it wins over an option.
    let mut login = info.redis_settings().clone();
    if let Some(database) = option(DATABASE).filter(|_| !has_database) {
        login = login.set_db(database.parse().map_err(|_| invalid("the database must be a number"))?);
    }
    if let Some(username) = option(USERNAME).filter(|_| login.username().is_none()) {
        login = login.set_username(username);
    }
    if let Some(password) = option(PASSWORD).filter(|_| login.password().is_none()) {
        login = login.set_password(password);
    }
    Ok(info.set_redis_settings(login))
}

const TLS: &[&str] = &["ssl", "tls"];
const DATABASE: &[&str] = &["db", "database"];
const USERNAME: &[&str] = &["user", "username"];
const PASSWORD: &[&str] = &["pass", "password"];

/// Explains the forms that other clients take, and those that would name the wrong server.
fn known_mistake(text: &str) -> Option<&'static str> {
    let text = text.to_ascii_lowercase();
    let Some((scheme, rest)) = text.split_once("://") else {
        let is_connection_string = text.contains(",password=") || text.contains(",ssl=");
        return is_connection_string.then_some(
            "it is a connection string, as Azure gives; `HOST:6380,password=KEY,ssl=True` is \"rediss://:KEY@HOST:6380\"",
        );
    };
    if scheme.contains("sentinel") {
        return Some(
            "Sentinel has a setting of its own: `sentinel = { master = \"main\", urls = [\"redis://host:26379\"] }` in \
             [store], or `RedisConfig::sentinel`",
        );
    }
    if scheme.contains("cluster") {
        return Some(
            "a Cluster has a setting of its own: `cluster = [\"redis://host:6379\"]` in [store], or `RedisConfig::cluster`",
        );
    }
    // The host ends at the first of these, so a later @ shows that the password was cut there. In the
    // value of a credential's option it is harmless.
    let after_host = &rest[rest.find(['/', '?', '#']).unwrap_or(rest.len())..];
    let (before_at, _) = after_host.split_once('@').filter(|_| !scheme.ends_with("unix"))?;
    let option = before_at.split_once('?').and_then(|(_, query)| query.rsplit('&').next()?.split_once('='));
    let is_in_option = option.is_some_and(|(name, _)| USERNAME.contains(&name) || PASSWORD.contains(&name))
        && !before_at.contains('#');
    (!is_in_option)
        .then_some("its password has a #, ? or /, so it would name another server; write %23, %3F or %2F")
}

/// `url` without anything that may be a password, however malformed it is.
fn redacted(url: &str) -> String {
    let (scheme, rest) = match url.find("://") {
        Some(end) if url[..end].chars().all(|c| c.is_ascii_alphabetic() || c == '+') => url.split_at(end + 3),
        _ => ("", url),
    };
    let (login, rest) = match rest.rsplit_once('@') {
        // The `@` is inside an option, and what follows may be the end of a password.
        Some((before, _)) if before.contains('=') => return format!("{scheme}***"),
        Some((_, rest)) => ("***@", rest),
        None => ("", rest),
    };
    // Options can hold a password, and so can the text in the place of the port.
    let options = rest.find(['?', '#', ',', ';', ' ']).unwrap_or(rest.len());
    let host = rest[..options].rfind(']').unwrap_or(0);
    let port = rest[host..options].find(':').map(|colon| host + colon + 1).filter(|&start| {
        let port = rest[start..options].split('/').next().unwrap_or_default();
        port.len() > 5 || !port.bytes().all(|byte| byte.is_ascii_digit())
    });
    let shown = port.unwrap_or(options);
    format!("{scheme}{login}{}{}", &rest[..shown], if shown < rest.len() { "***" } else { "" })
}
