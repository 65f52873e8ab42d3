//! A write that shows whether a server can count. A replica and a full Redis still answer reads.

use redis::aio::MultiplexedConnection;
use smallvec::smallvec;
use tokio::time::{Instant, timeout_at};

use super::{
    batch::Batch,
    job::{Caller, Job},
};
use crate::{
    model::{Charge, Key, Limit, Quota, StoreError},
    store::{
        Operation, Parts,
        redis::{
            failure::{store_error, timed_out},
            options::Options,
        },
    },
};

/// A charge that is always admitted, on a counter that expires within two seconds.
pub(crate) fn parts(key: Key) -> Parts {
    smallvec![Charge::of(Limit::new("weir-probe", Quota::per_second(u32::MAX)), key).into()]
}

/// Writes over a connection that is not in use yet.
pub(crate) async fn write(
    client: &mut MultiplexedConnection,
    key: Key,
    server: &str,
    options: &Options,
) -> Result<(), StoreError> {
    let deadline = Instant::now() + options.timeout;
    let job = Job::new(Operation::Charge, parts(key), deadline, Caller::Background, &options.clock);
    let mut batch = Batch::new(&job, 1);
    batch.add(&job, 0, &options.prefix);
    match timeout_at(job.deadline, batch.command(&options.clock, true).exec_async(client)).await {
        Ok(result) => result.map_err(|error| store_error(server, &error)),
        Err(_) => Err(timed_out(server)),
    }
}
