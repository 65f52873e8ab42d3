//! Finds out what became of the calls whose replies were lost, by reading their receipts. No request waits for this.

use std::{collections::BTreeMap, time::Duration};

use futures_util::future::join_all;
use redis::{Cmd, cmd};

use super::{
    driver::{Finding, Question, RECEIPT_LIFETIME},
    options::Options,
    primary::Primary,
    store::RedisStore,
};
use crate::model::StoreError;

const RETRY_INTERVAL: Duration = Duration::from_millis(100);
const PAGE: usize = 512;
/// Redis's clock and ours can run at slightly different rates.
const CLOCK_MARGIN: Duration = Duration::from_secs(60);

impl RedisStore {
    /// Resolves each call that is lost, for ever.
    pub(crate) async fn keep_resolving(&self) {
        let lost_calls = &self.options.lost_calls;
        loop {
            let questions = lost_calls.questions();
            if questions.is_empty() {
                lost_calls.added.notified().await;
                continue;
            }
            let mut by_primary = BTreeMap::new();
            for question in questions {
                if let Some(primary) = self.known_primary_for(&question.tag) {
                    let name = primary.name().to_owned();
                    by_primary.entry(name).or_insert((primary, Vec::new())).1.push(question);
                }
            }
            join_all(by_primary.values().map(|(primary, questions)| self.resolve(primary, questions))).await;
            tokio::time::sleep(RETRY_INTERVAL).await;
        }
    }

    /// A call that cannot be resolved now stays lost, and is asked about again.
    async fn resolve(&self, primary: &Primary, questions: &[Question]) -> Result<(), StoreError> {
        for page in questions.chunks(PAGE) {
            let mut replies = primary.query_all(page.iter().map(command).collect()).await?;
            let mut void = Vec::new();
            for question in page {
                let rows: Vec<u8> = match replies.take() {
                    Some(rows) => rows,
                    // Unlike a pipeline, a single command follows a Cluster's redirections.
                    None => match self.query(&question.tag, &command(question)).await {
                        Ok(rows) => rows,
                        Err(error) if error.kind().is_temporary() => return Err(error),
                        Err(_) => continue,
                    },
                };
                if rows.is_empty() {
                    void.push(question);
                } else {
                    self.conclude(question, Finding::Ran { rows });
                }
            }
            self.conclude_void(primary, &void).await?;
        }
        Ok(())
    }

    /// These calls had no receipt. That shows that they did not run, unless their receipts can have gone.
    async fn conclude_void(&self, primary: &Primary, questions: &[&Question]) -> Result<(), StoreError> {
        if !questions.is_empty() {
            primary.check_for_loss().await?;
        }
        for question in questions {
            let may_have_expired = question.sent.elapsed() + CLOCK_MARGIN >= RECEIPT_LIFETIME;
            let may_be_lost = self.options.listener.losses() > question.losses;
            self.conclude(
                question,
                if may_have_expired || may_be_lost { Finding::Unknown } else { Finding::NotRun },
            );
        }
        Ok(())
    }

    fn conclude(&self, question: &Question, finding: Finding) {
        let Options { lost_calls, listener, clock, .. } = &*self.options;
        lost_calls.conclude(question.number, finding, &**listener, clock);
    }
}

fn command(question: &Question) -> Cmd {
    let mut command = cmd("EVAL");
    command.arg(weir_lua::RESOLVE).arg(1).arg(&question.receipt);
    command.arg(question.number).arg(RECEIPT_LIFETIME.as_millis() as u64);
    command
}
