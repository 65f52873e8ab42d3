//! What the rules would have done to the traffic in access logs.
//!
//! Each `source` gives a `line` at a time, without what its `collector` added, from the `combined`, `envoy` or `json`
//! format. `merge` puts them in order of time for the library to decide, and the `outcome` becomes a `report`, or `html`.

mod collector;
mod combined;
mod envoy;
mod html;
mod json;
mod line;
mod merge;
mod outcome;
mod report;
mod source;

use std::path::{Path, PathBuf};

use tower_weir::{BoxError, internal, replay::Replay};

pub(super) use self::{
    collector::without_colours,
    source::{decode, open},
};
use self::{line::Reader, merge::Merge, outcome::Outcome, source::Source};
use super::note::note;

pub(crate) fn run(
    file: &Path,
    logs: &[PathBuf],
    as_json: bool,
    html: Option<&Path>,
) -> Result<String, BoxError> {
    let mut replay = Replay::new(internal::load(file)?.rules());
    let paths = if logs.is_empty() { &[PathBuf::from("-")][..] } else { logs };
    if let Some(html) = html
        .filter(|html| paths.iter().map(PathBuf::as_path).chain([file]).any(|path| is_same_file(path, html)))
    {
        return Err(format!("{} is being read; give --html a new file", html.display()).into());
    }
    let sources = paths.iter().map(|path| Source::open(path)).collect::<Result<_, _>>()?;
    let mut merge = Merge::new(sources, Reader::new(replay.headers()));
    let mut outcome = Outcome::default();
    merge.for_each(|line| {
        let at = line.at;
        let status = line.status;
        let is_admitted = replay.request(line.time(), &line.into_request(), status);
        outcome.count(at, is_admitted);
    })?;
    if merge.reader.names.len() == 1 && !merge.reader.has_addresses {
        return Err("every line has the same client, and it is no address; take off whatever stands before each line, or log the client's address".into());
    }
    if merge.reader.hosts.may_be_clients() {
        return Err(
            "each line starts with two addresses, and either may be the client; take off the one that is not"
                .into(),
        );
    }
    outcome.finish(replay.finish(), merge);

    if let Some(path) = html {
        std::fs::write(path, html::page(&outcome))
            .map_err(|error| format!("cannot write {}: {error}", path.display()))?;
    }
    if as_json {
        outcome.diagnostics.iter().for_each(note);
    }
    Ok(if as_json { report::json(&outcome) } else { report::text(&outcome) })
}

fn is_same_file(one: &Path, other: &Path) -> bool {
    one.canonicalize().is_ok_and(|one| other.canonicalize().is_ok_and(|other| one == other))
}
