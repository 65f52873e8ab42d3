//! Reads one file's domains into the trees.

use serde_json::{Map, Value};
use tower_weir::{Algorithm, Diagnostic, Level, Limit, Quota, internal};
use wildcard::WildcardBuilder;

use super::{
    domains::{Domain, Domains, KeyPath},
    fields::{Fields, Problem},
    manifest,
    tree::{Node, Pattern, Rule, limit_name},
    unit::Unit,
    yaml,
};

/// Every limit below them has them in its name.
const MAX_PATH_BYTES: usize = 1024;
const TOP: &[&str] = &["domain", "descriptors"];
const DESCRIPTOR: &[&str] = &[
    "key",
    "value",
    "rate_limit",
    "shadow_mode",
    "quota_mode",
    "share_threshold",
    "detailed_metric",
    "value_to_metric",
    "metadata",
    "secret",
    "descriptors",
];
const RATE_LIMIT: &[&str] = &[
    "unit",
    "requests_per_unit",
    "unlimited",
    "name",
    "replaces",
    "unit_multiplier",
    "algorithm",
    "burst",
    "count_denied",
];

/// The switches that change how a file is read.
#[derive(Clone, Copy)]
pub(super) struct Options {
    pub(super) merges_domains: bool,
    pub(super) has_calendar_months: bool,
}

struct Reader {
    options: Options,
    /// The domain, and the keys down to the node at hand.
    path: Vec<String>,
    /// How many of those nodes name a value.
    values: usize,
    limits: Vec<KeyPath>,
    secret_keys: Vec<(String, bool)>,
    warnings: Vec<Problem>,
}

pub(super) fn read(
    file: &str,
    text: &str,
    options: Options,
    domains: &mut Domains,
    diagnostics: &mut Vec<Diagnostic>,
) -> Result<(), String> {
    let at_its_line = |(line, problem): Problem| format!("{file}:{line}: {problem}");
    for top in manifest::domains(text).map_err(at_its_line)? {
        let (path, limits, secret_keys, warnings) = Default::default();
        let mut reader = Reader { options, path, values: 0, limits, secret_keys, warnings };
        reader.domain(&top, file, domains).map_err(at_its_line)?;
        reader.limits.into_iter().for_each(|path| domains.add(path));
        for (line, text) in reader.warnings {
            diagnostics.push(internal::diagnostic(Level::Warning, Some(format!("{file}:{line}")), text));
        }
    }
    Ok(())
}

impl Reader {
    fn domain(&mut self, top: &yaml::Node, file: &str, domains: &mut Domains) -> Result<(), Problem> {
        let fields = self.fields(top, TOP)?;
        let name = fields
            .text("domain")?
            .ok_or((fields.line, "the domain is missing or empty; add `domain: NAME`".to_owned()))?;
        if let Some(known) = domains.trees.get(name).filter(|_| !self.options.merges_domains) {
            let problem = format!(
                "the domain {name:?} is also in {}; rename one, or set merge_domain_config = true in [envoy]",
                known.file
            );
            return Err((fields.line_of("domain"), problem));
        }
        self.path.push(name.to_owned());
        let domain = domains
            .trees
            .entry(name.to_owned())
            .or_insert_with(|| Domain { file: file.to_owned(), ..Domain::default() });
        fields.list("descriptors")?.try_for_each(|item| self.descriptor(item, &mut domain.root))?;
        for (key, is_secret) in self.secret_keys.drain(..) {
            *domain.secret_keys.entry(key).or_default() |= is_secret;
        }
        Ok(())
    }

    fn descriptor(&mut self, item: &yaml::Node, parent: &mut Node) -> Result<(), Problem> {
        let fields = self.fields(item, DESCRIPTOR)?;
        let key = fields
            .text("key")?
            .ok_or((fields.line, "the descriptor's key is missing or empty; add `key: NAME`".to_owned()))?;
        let value = fields.text("value")?;
        let is_shared = fields.flag("share_threshold")?.unwrap_or(false);
        self.path.push(key.to_owned());
        self.values += usize::from(value.is_some());
        if self.path.iter().map(String::len).sum::<usize>() > MAX_PATH_BYTES {
            let problem = format!(
                "the domain and the keys down to here have over {MAX_PATH_BYTES} bytes; shorten them"
            );
            return Err((fields.line, problem));
        }
        let is_secret = fields.flag("secret")?.or(internal::names_a_credential(key).then_some(true));
        self.secret_keys.extend(is_secret.map(|is_secret| (key.to_owned(), is_secret)));
        let mut node = Node {
            is_secret,
            rule: fields.get("rate_limit").map(|limit| self.rule(limit, &fields)).transpose()?,
            ..Node::default()
        };
        fields.list("descriptors")?.try_for_each(|item| self.descriptor(item, &mut node))?;
        self.path.pop();
        self.values -= usize::from(value.is_some());

        let siblings = parent.children.entry(key.to_owned()).or_default();
        siblings.has_secret |= is_secret == Some(true);
        let is_twice = match value {
            Some(text) if text.contains('*') => {
                let wildcard = WildcardBuilder::from_owned(text.into())
                    .without_one_metasymbol()
                    .without_escape()
                    .build();
                let wildcard = wildcard.map_err(|error| (fields.line_of("value"), error.to_string()))?;
                siblings.wildcards.push((Pattern { text: text.to_owned(), wildcard, is_shared }, node));
                !siblings.patterns.insert(text.to_owned())
            }
            _ if is_shared => {
                return Err((
                    fields.line_of("share_threshold"),
                    "share_threshold needs a `*` in the value; add one, or remove it".to_owned(),
                ));
            }
            Some(text) => siblings.exact.insert(text.to_owned(), node).is_some(),
            None => siblings.any.replace(node).is_some(),
        };
        if is_twice {
            return Err((
                fields.line,
                format!("another descriptor here has the key {key:?} and the same value; join the two"),
            ));
        }
        Ok(())
    }

    fn rule(&mut self, node: &yaml::Node, descriptor: &Fields<'_>) -> Result<Rule, Problem> {
        let fields = self.fields(node, RATE_LIMIT)?;
        let (quota, period) = self.quota(&fields)?;
        let name = fields.text("name")?.unwrap_or_default();
        let replaced = |item: &yaml::Node| match self.fields(item, &["name"])?.text("name")? {
            None => {
                Err((item.line, "`replaces` has an empty name; give the name of another limit".to_owned()))
            }
            Some(other) if other == name => {
                Err((item.line, format!("limit {name:?} replaces itself; remove that")))
            }
            Some(other) => Ok(other.to_owned()),
        };
        let replaces = fields.list("replaces")?.map(replaced).collect::<Result<_, _>>()?;
        let limit = Limit::new(limit_name(&self.path), quota);
        self.limits.push(KeyPath { parts: self.path.clone(), general: (limit.clone(), self.values) });
        Ok(Rule {
            limit,
            period,
            name: name.to_owned(),
            replaces,
            counts_denied: fields
                .flag("count_denied")?
                .unwrap_or(quota.algorithm() == Algorithm::FixedWindow),
            is_shadow: descriptor.flag("shadow_mode")?.unwrap_or(false),
            is_quota: descriptor.flag("quota_mode")?.unwrap_or(false),
            metadata: descriptor.get("metadata").map(object).transpose()?.unwrap_or_default(),
        })
    }

    fn quota(&mut self, fields: &Fields<'_>) -> Result<(Quota, Option<(Unit, u32)>), Problem> {
        const UNITS: &str = "write second, minute, hour, day, week, month or year";
        let at =
            |key: &str, problem: &dyn std::fmt::Display| (fields.line_of(key), format!("{key}: {problem}"));
        let unit = match (fields.flag("unlimited")?.unwrap_or(false), fields.text("unit")?.map(Unit::named)) {
            (true, Some(Some(_))) => {
                return Err(at("unit", &"an unlimited limit has none; remove one of the two"));
            }
            (true, _) => return Ok((Quota::unlimited(), None)),
            (false, Some(Some(unit))) => unit,
            (false, _) => return Err(at("unit", &format_args!("it is missing or unknown; {UNITS}"))),
        };
        let requests = fields.number("requests_per_unit")?.unwrap_or_else(|| {
            self.warnings
                .push((fields.line, "`requests_per_unit` is missing, so every request is denied".to_owned()));
            0
        });
        let multiplier = fields.number("unit_multiplier")?.unwrap_or(1);
        let window = unit
            .window(requests, multiplier, self.options.has_calendar_months)
            .map_err(|error| at("unit_multiplier", &error))?;
        let algorithm =
            fields.text("algorithm")?.map(str::parse).transpose().map_err(|error| at("algorithm", &error))?;
        let quota = match (algorithm, fields.number::<u32>("burst")?) {
            (None, None) => Ok(window),
            (Some(Algorithm::LeakyBucket | Algorithm::Concurrent), _) => {
                return Err(at(
                    "algorithm",
                    &"Envoy can neither be told to delay a request, nor say when it ends; use token-bucket",
                ));
            }
            (Some(Algorithm::TokenBucket), Some(burst)) => window.token_bucket(burst.into()),
            (_, Some(_)) => return Err(at("burst", &"only a bucket has one; add `algorithm: token-bucket`")),
            (Some(algorithm), None) => window.with_algorithm(algorithm),
        };
        Ok((quota.map_err(|error| at("algorithm", &error))?, Some((unit, multiplier))))
    }

    /// The original ignores a key that it knows from another level, so that is only a warning.
    fn fields<'a>(&mut self, node: &'a yaml::Node, here: &[&str]) -> Result<Fields<'a>, Problem> {
        let fields = Fields::of(node)?;
        for &(key, line, _) in fields.entries.iter().filter(|(key, ..)| !here.contains(key)) {
            let key: String = key.chars().take(64).collect();
            if [TOP, DESCRIPTOR, RATE_LIMIT].concat().contains(&key.as_str()) {
                self.warnings
                    .push((line, format!("`{key}` is ignored at this level; check its indentation")));
                continue;
            }
            return Err((line, internal::unknown_word("key", &key, here.iter().copied()).to_string()));
        }
        Ok(fields)
    }
}

fn object(node: &yaml::Node) -> Result<Map<String, Value>, Problem> {
    Fields::of(node)?.entries.into_iter().map(|(key, _, value)| Ok((key.to_owned(), json(value)?))).collect()
}

fn json(node: &yaml::Node) -> Result<Value, Problem> {
    Ok(match &node.value {
        yaml::Value::Null => Value::Null,
        yaml::Value::Text(text, is_plain) => {
            let typed = is_plain
                .then(|| text.parse::<Value>().ok().filter(|value| value.is_number() || value.is_boolean()));
            typed.flatten().unwrap_or_else(|| text.as_str().into())
        }
        yaml::Value::List(items) => items.iter().map(|item| json(item)).collect::<Result<_, _>>()?,
        yaml::Value::Map(_) => object(node)?.into(),
    })
}
