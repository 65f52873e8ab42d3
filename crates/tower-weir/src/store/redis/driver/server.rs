//! The handle on one Redis server.

use std::{sync::Arc, time::Duration};

use futures_util::FutureExt;
use redis::{Cmd, FromRedisValue, Pipeline, Value};
use tokio::time::{Instant, timeout_at};

use super::{
    job::{Caller, Job, Queued, Reply},
    shared::Shared,
    side, task,
};
use crate::{
    model::StoreError,
    store::{
        Answer,
        redis::{
            background::{Background, Host},
            connect::Connector,
            failure::{Failure, Resolution, confirmation, driver_ended},
            options::Options,
        },
    },
};

/// How long a driver on another runtime has to show that it is running, once a deadline has passed.
const SIGN_OF_LIFE: Duration = Duration::from_millis(25);

pub(crate) struct Server {
    pub(crate) shared: Arc<Shared>,
    pub(crate) connector: Arc<Connector>,
    driver: Background,
}

impl Server {
    pub(crate) fn new(connector: Connector, options: Arc<Options>) -> Self {
        let shared = Arc::new(Shared::new(connector.to_string(), options));
        Self { shared, connector: Arc::new(connector), driver: Background::default() }
    }

    /// Queues the job at once, so that the future does not have to hold it.
    #[inline(always)]
    pub(crate) fn run(&self, job: Job) -> impl Future<Output = Result<Answer, Failure>> {
        let deadline = job.deadline;
        let caller = job.caller;
        let needs_receipt = job.needs_receipt;
        let submitted = self.submit(job);
        async move {
            match submitted.map_err(Failure::NotRun)? {
                (Host::OtherRuntime, reply) => {
                    Box::pin(self.wait_on_other_runtime(reply, deadline, caller, needs_receipt)).await
                }
                // The driver keeps the deadline, which spares each request a timer.
                (Host::CallersRuntime | Host::Unknown, mut reply) => received(&mut reply).await,
            }
        }
    }

    /// Every function between here and the queue is inlined, because each call would copy the job's 230 bytes.
    #[inline(always)]
    fn submit(&self, job: Job) -> Result<(Host, Reply), StoreError> {
        let host = self.driver.ensure(|| self.new_driver())?;
        let (queued, reply) = Queued::new(job);
        self.shared.submit(queued, host, Instant::now)?;
        Ok((host, reply))
    }

    /// Sends a command other than the script, which must be safe to send twice.
    pub(crate) async fn query<T: FromRedisValue>(
        &self,
        command: &Cmd,
        is_asking: bool,
    ) -> Result<T, Failure> {
        side::query(&self.shared, &self.connector, command, is_asking).await
    }

    /// Sends several such commands in one pipeline.
    pub(crate) async fn query_all(&self, commands: Vec<Cmd>) -> Result<Vec<Value>, Failure> {
        let mut pipeline = Pipeline::with_capacity(commands.len());
        for command in commands {
            pipeline.add_command(command);
        }
        side::query_all(&self.shared, &self.connector, &pipeline).await
    }

    /// Leaves the deadline to the driver for as long as that shows signs of life. If its runtime stands
    /// still, the driver moves to this one, so that only the requests until then are affected.
    async fn wait_on_other_runtime(
        &self,
        mut reply: Reply,
        deadline: Instant,
        caller: Caller,
        needs_receipt: bool,
    ) -> Result<Answer, Failure> {
        if caller == Caller::Background {
            // The first poll may be in a destructor, on a runtime that is ending and has no timers left.
            tokio::task::yield_now().await;
        }
        if let Ok(result) = timeout_at(deadline, received(&mut reply)).await {
            return result;
        }
        loop {
            let turns = self.shared.poke_driver();
            if let Ok(result) = timeout_at(Instant::now() + SIGN_OF_LIFE, received(&mut reply)).await {
                return result;
            }
            if self.shared.poke_driver() == turns {
                self.driver.take_over(|| self.new_driver());
                return Err(Failure::DriverStalled(needs_receipt.then(|| confirmation(reply))));
            }
        }
    }

    fn new_driver(&self) -> impl Future<Output = ()> + use<> {
        task::run(self.shared.clone(), self.connector.clone())
    }
}

pub(super) async fn received(reply: &mut Reply) -> Result<Answer, Failure> {
    match reply.await {
        // The last known state already includes a late answer. So the failure policy would count this request twice, and
        // could refuse it for the unit that Redis has just granted it.
        Ok(Err(Failure::Overdue(error, late_answer))) => {
            late_answer.get().cloned().ok_or(Failure::MayHaveRun(error))
        }
        Ok(Err(Failure::Unconfirmed(error, confirmation))) => match confirmation.clone().now_or_never() {
            Some(Resolution::Ran(late_answer)) => Ok(late_answer),
            _ => Err(Failure::Unconfirmed(error, confirmation)),
        },
        Ok(result) => result,
        Err(_) => Err(Failure::MayHaveRun(driver_ended())),
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.shared.close();
    }
}
