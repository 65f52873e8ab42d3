//! Lists what keys have used of a billing period. Each key is printed as soon as it is read.

mod output;

use std::{
    io::{self, IsTerminal},
    pin::pin,
};

use futures_util::TryStreamExt;
use tower_weir::BoxError;

use self::output::Output;
use super::{note::note, progress::Progress};
use crate::{
    cli::Usage,
    operator::{
        Catalog,
        reports::{Reports, Span, is_about_one_key},
    },
};

const MAX_LISTED: u64 = 10;

pub(crate) async fn run(usage: &Usage) -> Result<String, BoxError> {
    let catalog = Catalog::load(&usage.counter.file)?;
    let named = &usage.counter.named;
    let span = Span { period: usage.period.unwrap_or_default(), from: usage.from, to: usage.to };
    let reports = Reports::open(&catalog, named, span).await?;
    let mut reports = pin!(reports.stream());
    let lists_all = named.key.is_empty();

    let mut output = Output::new(usage);
    // Rows that go to the terminal show the progress by themselves.
    let mut progress = (!io::stdout().is_terminal()).then(|| Progress::new("keys read"));
    let (mut read, mut failed) = (0, 0);
    while let Some(result) = reports.try_next().await? {
        read += 1;
        progress.iter_mut().for_each(|progress| progress.show(read));
        match result {
            Ok(report) => match output.write(&report) {
                // A closed pipe is the reader's choice.
                Err(error) if error.kind() == io::ErrorKind::BrokenPipe => return Ok(String::new()),
                written => written?,
            },
            Err(error) if lists_all && is_about_one_key(&error) => {
                failed += 1;
                if failed <= MAX_LISTED {
                    progress.iter().for_each(Progress::clear);
                    note(error);
                }
            }
            Err(error) => return Err(error.into()),
        }
    }
    drop(progress);
    output
        .finish()
        .or_else(|error| if error.kind() == io::ErrorKind::BrokenPipe { Ok(()) } else { Err(error) })?;
    match failed {
        0 => Ok(String::new()),
        _ => Err(format!(
            "{failed} of {read} keys are left out, as their usage cannot be read exactly; see the notes above"
        )
        .into()),
    }
}
