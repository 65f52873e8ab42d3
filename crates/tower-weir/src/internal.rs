//! What only the gateway needs. It is released together with this crate, so any of this may change in any version.

use std::{
    collections::HashMap,
    fmt::Display,
    net::IpAddr,
    sync::{Arc, atomic::AtomicBool},
    time::Duration,
};

use http::HeaderName;

use crate::{
    algorithm::Reading,
    config::{Config, Reader, StoreReport},
    extract::{ClientIp, KNOWN_HEADERS},
    layer::RateLimitLayer,
    limiter::{Allowed, Clear, Limiter, Threshold},
    model::{ChangeError, ConfigError, Diagnostic, Key, Level, Limit, Place, Quota, StoreError, words},
    observe::Reason,
    rules::Rules,
    store::Operation,
    tools::scan::Scan,
};
pub use crate::{
    config::rules::Need,
    extract::{
        named::names_a_credential,
        plan::{NoPlan, Plan},
    },
    layer::unserved::RefundIfUnsent,
    limiter::{ACTIVITY_KEPT, Activity, Instance, PUBLISH_INTERVAL, Refusals, Totals, USAGE_TARGET},
    model::quota::duration as parse_duration,
    observe::LogInterval,
    rules::{
        costs::{CostSource, Prices},
        plan_reader::PlanReader,
        plan_source::{Caller, PlanSource},
    },
};

/// As [`Config::load`], for a file whose limits the gateway applies if it has a frontend.
pub fn load(path: &std::path::Path) -> Result<Config, ConfigError> {
    Config::load_for(path, Reader::Gateway)
}

/// As [`load`], with the limits as the file states them, to be shown.
pub fn load_to_show(path: &std::path::Path) -> Result<Config, ConfigError> {
    Config::load_for(path, Reader::Command)
}

/// One of the gateway's keys, such as `listen` or `envoy.rules`, expanded and then read by `parse`. An error has the
/// file and the line.
pub fn setting<T, E: Display>(
    config: &Config,
    key: &str,
    parse: impl FnOnce(&str) -> Result<T, E>,
) -> Result<Option<T>, ConfigError> {
    config.gateway.get(key, parse)
}

/// The keys in one of the gateway's tables, such as `upstream_headers`.
pub fn keys_of<'a>(config: &'a Config, table: &'a str) -> impl Iterator<Item = &'a str> {
    config.gateway.keys_of(table)
}

/// Fails if one of the gateway's sections has a key that is not `known`, or lacks one that is `required`. Each of those has
/// an example.
pub fn check_section(
    config: &Config,
    name: &str,
    known: &[&str],
    required: &[(&str, &str)],
) -> Result<(), ConfigError> {
    config.gateway.check_section(name, known, required)
}

/// Whether the file names a Redis.
pub fn uses_redis(config: &Config) -> bool {
    config.store.uses_redis()
}

/// A limiter on the file's `[store]` for a command. The file's deadline is meant for a warm connection, and a command's
/// first call has to connect too.
pub fn limiter_for_command(config: &Config) -> Result<Limiter, ConfigError> {
    config.store.limiter(Limiter::builder(), Some(Duration::from_secs(5)))
}

/// A limiter on the file's `[store]` that calls `hook` at each threshold. `is_in_use` says whether any limit has one.
pub fn limiter_with_hook<F: Future<Output = Result<(), String>> + Send + 'static>(
    config: &Config,
    is_in_use: Arc<AtomicBool>,
    hook: impl Fn(Threshold) -> F + Send + Sync + 'static,
) -> Result<Limiter, ConfigError> {
    let builder = Limiter::builder().on_threshold(hook).thresholds_in_use(is_in_use);
    let has_console = keys_of(config, "console").next().is_some();
    config.store.limiter(if has_console { builder.with_activity() } else { builder }, None)
}

/// As [`Config::examine_store`], for the file's limits and these `others`.
pub async fn examine_store(config: &Config, others: Vec<Limit>) -> Result<StoreReport, ConfigError> {
    config.examine_store_with(others).await
}

/// Whether `[store]` differs from that of the `running` file in more than [`Config::renew_credentials`] can change.
pub fn needs_new_limiter(config: &Config, running: &Config) -> bool {
    !config.store.is_same_but_for_logins(&running.store)
}

/// The limits that have a need that `is_wanted`, each as its file, line and name.
pub fn needing(config: &Config, is_wanted: impl Fn(Need) -> bool) -> impl Iterator<Item = &str> {
    config.needs.iter().filter(move |(need, _)| is_wanted(*need)).map(|(_, limit)| limit.as_str())
}

/// The `layer` for a proxy that only asks. Every status counts, and no request is held for longer than `patience`.
pub fn for_questions(layer: &RateLimitLayer, patience: Duration) -> RateLimitLayer {
    layer.for_questions(patience)
}

/// The headers in which proxies usually name the client.
pub const FORWARDING_HEADERS: [&str; 9] = KNOWN_HEADERS;

/// The header in which the rules' own proxies do.
pub fn client_ip_header(rules: &Rules) -> &HeaderName {
    rules.client_ip().header_name()
}

/// The headers that the rules read.
pub fn headers_read(rules: &Rules) -> Vec<HeaderName> {
    rules.headers_read()
}

/// Each rule's limit, in order.
pub fn limits(rules: &Rules) -> impl Iterator<Item = &Limit> {
    rules.limits()
}

/// The quota that the rule of this `name` gives `key`, without any `quota_fn`. It is `None` if there is no such rule.
pub fn quota_for(rules: &Rules, name: &str, key: &Key) -> Option<Quota> {
    Some(rules.rule(name).ok()?.limit().for_key(key, None).quota())
}

/// The counters that a key stands for under the rule of this `name`, when it is given as a person would type it: one
/// value for each part of a tuple. An address gives two, if it could be either the key or a client that sent none.
pub fn counters(rules: &Rules, name: &str, values: &[&str]) -> Result<Vec<(Limit, Key)>, ConfigError> {
    rules.counters(name, values)
}

/// What a plain `value` looks like, if that is not one key.
pub fn doubt(rules: &Rules, value: &str) -> Option<&'static str> {
    rules.client_ip().doubt(value)
}

/// Why the rule of this `name` sees no request of `key`, which was typed as `values`, if it does not.
pub fn blind_to(rules: &Rules, name: &str, key: &Key, values: &[&str]) -> Option<String> {
    rules.blind_to(name, key, values)
}

/// Whether the rule of this `name` makes keys of the kind of `key`.
pub fn can_give(rules: &Rules, name: &str, key: &Key) -> bool {
    rules.can_give(name, key)
}

/// Whether the rule of this `name` is in shadow.
pub fn is_in_shadow(rules: &Rules, name: &str) -> bool {
    rules.is_in_shadow(name)
}

/// How the rules find the client's address.
pub fn client_ip(rules: &Rules) -> &ClientIp {
    rules.client_ip()
}

/// Whether a peer at `address` is a trusted proxy.
pub fn trusts(client_ip: &ClientIp, address: IpAddr) -> bool {
    client_ip.trusts(address)
}

/// Whether any proxy is trusted.
pub fn trusts_any(client_ip: &ClientIp) -> bool {
    client_ip.trusts_any()
}

/// Whether the limit is counted in each instance's memory.
pub fn is_per_instance(limit: &Limit) -> bool {
    limit.is_per_instance()
}

/// Whether the quota is a billing period, or a fixed window of an hour or more.
pub fn is_long_window(quota: Quota) -> bool {
    quota.is_long_window()
}

/// Whether the quota is a billing period, and so has a history.
pub fn is_billing_period(quota: Quota) -> bool {
    quota.is_billing_period()
}

/// Whether tenants share each of the limit's keys.
pub fn is_pool(limit: &Limit) -> bool {
    limit.is_pool()
}

/// What would still be admitted, overage included.
pub fn available(usage: &crate::Usage) -> u64 {
    usage.available()
}

/// As [`Limiter::reset`], but a billing period's history goes too, and with it the key's name.
pub async fn erase(limiter: &Limiter, limit: &Limit, key: &Key) -> Result<(), StoreError> {
    limiter.clear(crate::Charge::new(limit, key), Clear::Everything).await
}

/// A diagnostic of the gateway's own. `line` is a file and a line, such as `weir.toml:7`.
pub fn diagnostic(level: Level, line: Option<String>, text: impl Into<String>) -> Diagnostic {
    Diagnostic::new(level, line.map_or(Place::Everything, Place::Line), text)
}

/// The error for a word that is none of the `known` ones. It suggests the nearest.
pub fn unknown_word<'a>(what: &str, text: &str, known: impl Iterator<Item = &'a str>) -> ConfigError {
    words::unknown(what, text, known)
}

/// Frees the slots of requests that are about to be cut off.
pub async fn abandon_slots(limiter: &crate::Limiter) {
    limiter.abandon_slots().await;
}

/// As [`Limiter::flush`], but it waits for Redis for this `time`, and logs no usage.
pub async fn send_pending(limiter: &Limiter, time: Duration) {
    let start = tokio::time::Instant::now();
    tokio::join!(limiter.send_pending(|| false), limiter.publish_activity());
    if let pending @ 1.. = limiter.health().owed() {
        tracing::warn!(pending, "some pending work has not reached Redis; waiting for it");
        limiter.send_pending(|| start.elapsed() < time).await;
    }
}

/// Logs each sum of usage that Redis has not had, for a process that must end now. Returns how many there are.
pub async fn give_up(limiter: &Limiter) -> usize {
    limiter.give_up().await
}

/// As [`Limiter::refund`], but no override changes a charge's quota.
pub async fn refund_as_given(
    limiter: &Limiter,
    charges: Vec<crate::Charge>,
) -> Result<Vec<crate::Usage>, StoreError> {
    limiter.adjust_as_given(Operation::Refund { tag: Reading::LATEST }, charges).await
}

/// Denies `key` for `time` under every quota that a limit of this name has or gets, until it is reset.
pub async fn block_by_name(
    limiter: &Limiter,
    limit: &Limit,
    key: &Key,
    time: Duration,
) -> Result<(), ChangeError> {
    limiter.block_by_name(limit, key, time).await
}

/// The blocks by name as the limiter last read them: each one's limit, key and time left.
pub fn named_blocks(limiter: &Limiter) -> Vec<(String, Key, Duration)> {
    limiter.named_blocks()
}

/// As [`Limiter::record`], but no override changes a charge's quota.
pub async fn record_as_given(
    limiter: &Limiter,
    charges: Vec<crate::Charge>,
) -> Result<Vec<crate::Usage>, StoreError> {
    limiter.adjust_as_given(Operation::Force, charges).await
}

/// Whether a key keeps its usage when it goes from one of these quotas to the other.
pub fn share_counts(one: Quota, other: Quota) -> bool {
    one.tag() == other.tag()
}

/// Counts and reports a request of Envoy's that passes, because no file has its domain.
pub fn unknown_domain(limiter: &Limiter, detail: impl Display) {
    limiter.problems().uncounted(Reason::UnknownDomain, detail);
}

/// The counters in Redis whose key `is_wanted` under one of the `limits`, each with the index of its limit.
pub async fn stored_keys(
    limiter: &Limiter,
    limits: &[Limit],
    is_wanted: impl Fn(&Limit, &Key) -> bool,
) -> Result<Vec<(usize, Key)>, StoreError> {
    let Some(store) = limiter.redis_store() else { return Ok(Vec::new()) };
    let places: HashMap<&str, usize> =
        limits.iter().map(|limit| limit.series().stored_name()).zip(0..).collect();
    let mut scan = Scan::start(store).await?;
    let mut found = Vec::new();
    while let Some(page) = scan.next_page().await? {
        let ours = page.into_iter().filter_map(|stored| Some((*places.get(stored.limit())?, stored.key)));
        found.extend(ours.filter(|(place, key)| is_wanted(&limits[*place], key)));
    }
    Ok(found)
}

/// Fails if the `layer` would refuse these `rules`.
pub fn check_new_rules(layer: &RateLimitLayer, rules: &Rules) -> Result<(), ConfigError> {
    layer.check_new_rules(rules)
}

/// Whether the limit gives any key credits.
pub fn has_credits(limit: &Limit) -> bool {
    let for_keys = limit.key_quotas().into_iter().flat_map(|quotas| quotas.fixed.values().copied());
    for_keys.chain([limit.quota()]).any(|quota| quota.credits() > 0)
}

/// Whether the quota is a billing period under the override `unlimited`.
pub fn is_uncapped(quota: Quota) -> bool {
    quota.is_uncapped()
}

/// A billing period's key that is no longer used is kept for at least this long.
pub const HISTORY_KEPT: Duration = Duration::from_millis(crate::limiter::KEPT_MS);

/// The limit as it applies to `key`, under the live overrides that the limiter has last read.
pub fn in_force(limiter: &Limiter, limit: &Limit, key: &Key) -> Limit {
    limiter.attempt([crate::Charge::new(limit, key)].into()).charges[0].limit.clone()
}

/// The form in which each shared billing period's keys are stored. Under another form, every customer has another key.
pub fn billing_key_forms(rules: &Rules) -> impl Iterator<Item = (&Limit, String)> {
    rules.billing_key_forms()
}

/// Reads the note of this `kind` that is stored beside a key's counters.
pub async fn read_note(
    limiter: &Limiter,
    kind: &str,
    limit: &Limit,
    key: &Key,
) -> Result<Option<String>, StoreError> {
    limiter.read_note(kind, limit, key).await
}

/// Stores such a note for 400 days.
pub async fn write_note(
    limiter: &Limiter,
    kind: &str,
    limit: &Limit,
    key: &Key,
    text: &str,
) -> Result<(), StoreError> {
    limiter.write_note(kind, limit, key, text).await
}

/// The time that a gRPC call's `grpc-timeout` allows.
pub fn grpc_timeout(headers: &http::HeaderMap) -> Option<Duration> {
    crate::layer::grpc::timeout(headers)
}

/// Runs `work`, in which no decision waits for Redis beyond the `deadline`.
pub fn with_deadline<F: Future>(deadline: tokio::time::Instant, work: F) -> impl Future<Output = F::Output> {
    crate::limiter::CALLERS_DEADLINE.scope(deadline, work)
}

/// Says where the `rules` get their callers' plans.
pub fn set_plan_source(rules: &Rules, source: Arc<dyn PlanSource>) {
    rules.set_plan_source(source);
}

/// Whether any limit counts by an id that is looked up.
pub fn uses_lookup(rules: &Rules) -> bool {
    rules.outlines().any(|rule| rule.uses_lookup)
}

/// Whether every request that is not exempt needs a valid credential.
pub fn always_needs_plan(rules: &Rules) -> bool {
    rules.always_needs_plan()
}

/// Takes a caller's credential out of every place in which the lookup would find it.
pub fn remove_credentials(rules: &Rules, request: &mut http::request::Parts) {
    for credential in rules.credentials() {
        credential.remove_credential(request);
    }
}

/// Whether the limit has `notify_at`.
pub fn has_thresholds(limit: &Limit) -> bool {
    !limit.thresholds().is_empty()
}

/// Each limit that has `settle`, and where it finds the cost.
pub fn cost_sources(rules: &Rules) -> impl Iterator<Item = (&Limit, &CostSource)> {
    rules.outlines().filter_map(|rule| Some((rule.limit, rule.cost_source?)))
}

/// The limits that have charged a request, and those in shadow that may.
pub fn charged_limits(allowed: &Allowed) -> impl Iterator<Item = &Limit> {
    allowed.charged_limits()
}

/// Counts and reports a response that did not give its cost.
pub fn cost_missing(allowed: &Allowed, detail: impl Display) {
    allowed.problems().uncounted(Reason::CostMissing, detail);
}

/// What all instances have decided in the last `since`, under these `limits` and any others. It is `None` if the limiter keeps
/// no activity.
pub async fn activity(
    limiter: &Limiter,
    since: Duration,
    limits: &[Limit],
) -> Option<Result<Activity, StoreError>> {
    limiter.activity(since, limits).await
}

/// Publishes the limiter's latest activity. One on Redis does that by itself.
pub async fn publish_activity(limiter: &Limiter) {
    limiter.publish_activity().await;
}

/// Whether Redis remembers a record with this `id`, or a refund with it.
pub async fn knows_id(
    limiter: &Limiter,
    limit: &Limit,
    key: &Key,
    id: &str,
    is_refund: bool,
) -> Result<bool, StoreError> {
    limiter.knows_id(limit, key, id, is_refund).await
}
