//! What is sent on a new connection before any job is.

use redis::{Cmd, aio::MultiplexedConnection};
use smallvec::smallvec;
use tokio::time::{Instant, timeout, timeout_at};

use super::{
    batch::Batch,
    job::{Caller, Job},
    loss_check::LossCheck,
    shared::Shared,
};
use crate::{
    model::{Charge, Key, Limit, Quota, StoreError, identity},
    store::{
        Operation, Parts,
        redis::{
            connect::CONNECT_TIMEOUT,
            failure::{store_error, timed_out},
            options::Options,
            replies::Replies,
        },
    },
};

/// A charge that is always admitted, on a counter that expires within two seconds.
pub(crate) fn parts(key: Key) -> Parts {
    smallvec![Charge::of(Limit::new("weir-probe", Quota::per_second(u32::MAX)), key).into()]
}

/// Shows whether the server can count. A replica and a full Redis still answer reads.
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

/// Shows that the connection leads to Redis, whatever Redis answers.
pub(super) async fn read(client: &mut MultiplexedConnection, server: &Shared) -> Result<(), StoreError> {
    let name = identity::redis_key_beside(&server.options.prefix, &server.probe_key.lock(), "epoch");
    send(client, vec![redis::cmd("EXISTS").arg(name).take()], server).await.map(drop)
}

/// Reports a loss of data before any job can see the counters that it has left.
pub(super) async fn check_for_loss(
    client: &mut MultiplexedConnection,
    server: &Shared,
) -> Result<(), StoreError> {
    let mut commands = Vec::new();
    let check = LossCheck::start(server, false, &mut commands);
    check.finish(&mut send(client, commands, server).await?);
    Ok(())
}

async fn send(
    client: &mut MultiplexedConnection,
    commands: Vec<Cmd>,
    server: &Shared,
) -> Result<Replies, StoreError> {
    let mut pipeline = redis::Pipeline::with_capacity(commands.len());
    for command in commands {
        pipeline.add_command(command);
    }
    let sending = client.send_packed_commands(&pipeline, 0, pipeline.len());
    match timeout(server.options.timeout.max(CONNECT_TIMEOUT), sending).await {
        Ok(replies) => replies.map(Replies::new).map_err(|error| store_error(&server.name, &error)),
        Err(_) => Err(timed_out(&server.name)),
    }
}
