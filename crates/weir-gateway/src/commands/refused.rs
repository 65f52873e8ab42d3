//! The first part of `top`: the keys that are refused most. It scans nothing, so it is printed at once.

use std::time::Duration;

use tower_weir::{BoxError, internal::Activity};

use crate::operator::{
    Catalog,
    refusals::{self, first_and_last},
    target::in_words,
};

const MAX_ROWS: usize = 20;

/// The refusals under the limit of this `name`, or under all.
pub(super) async fn report(
    catalog: &Catalog,
    name: Option<&str>,
    since: Duration,
    as_json: bool,
) -> Result<String, BoxError> {
    let mut activity = refusals::activity(catalog, since).await?;
    if let Some(name) = name {
        // An application can have limits that the file does not name.
        if !activity.limits.contains_key(name) {
            catalog.limit(name)?;
        }
        activity.refusals.retain(|refusals| refusals.limit == name);
    }
    Ok(if as_json {
        format!("{}\n", refusals::to_json(&activity.refusals))
    } else {
        to_text(&activity, since)
    })
}

fn to_text(activity: &Activity, since: Duration) -> String {
    let since = in_words(since);
    if activity.instances.is_empty() && activity.limits.is_empty() {
        return format!("no instance has reported any traffic in the last {since}\n");
    }
    if activity.refusals.is_empty() {
        return format!("no key was refused in the last {since}\n");
    }
    let mut text =
        format!("refused most in the last {since}\n     refused  first (UTC)  last      limit and key\n");
    for one in activity.refusals.iter().take(MAX_ROWS) {
        let times =
            first_and_last(activity, one).map(|time| jiff::Timestamp::try_from(time).unwrap_or_default());
        let [first, last] = times.map(|time| time.strftime("%H:%M:%S").to_string());
        text += &format!("{:>12}  {first}     {last}  {} {}\n", one.total, one.limit.escape_debug(), one.key);
    }
    text
}
