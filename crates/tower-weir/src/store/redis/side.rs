//! Commands other than the script, on a connection of their own. If an ACL or a proxy refuses one, that cannot
//! disturb the limits.

use std::{
    sync::{Arc, Weak},
    time::Duration,
};

use redis::{Cmd, FromRedisValue};
use tokio::time::timeout;

use super::{
    connect::Connection,
    driver::Server,
    failure::{store_error, timed_out},
    store::RedisStore,
};
use crate::model::{Key, StoreError};

const LEAST_TIMEOUT: Duration = Duration::from_secs(1);

pub(crate) struct SideConnection {
    server: Weak<Server>,
    connection: Option<Connection>,
    timeout: Duration,
}

impl SideConnection {
    /// One for each primary.
    pub(crate) async fn to_each(store: &RedisStore) -> Result<Vec<Self>, StoreError> {
        store.server_for(&Key::global()).await?;
        Ok(store.servers().iter().map(|server| Self::new(store, server)).collect())
    }

    /// One to the primary that holds `key`. That is `known`, with its connection, unless the key has moved.
    pub(crate) async fn to_owner(
        store: &RedisStore,
        key: &Key,
        known: Option<Self>,
    ) -> Result<Self, StoreError> {
        let server = match store.known_server_for(key).filter(|_| known.is_some()) {
            Some(server) => server,
            None => store.server_for(key).await?,
        };
        Ok(known
            .filter(|known| known.server.as_ptr() == Arc::as_ptr(&server))
            .unwrap_or_else(|| Self::new(store, &server)))
    }

    fn new(store: &RedisStore, server: &Arc<Server>) -> Self {
        Self { server: Arc::downgrade(server), connection: None, timeout: store.timeout().max(LEAST_TIMEOUT) }
    }

    pub(crate) async fn query<T: FromRedisValue>(&mut self, command: &Cmd) -> Result<T, StoreError> {
        let server = self.server.upgrade().ok_or_else(|| timed_out("a primary that has been replaced"))?;
        let mut connection = match self.connection.take() {
            Some(connection) => connection,
            None => server.connector.connect().await?,
        };
        let reply = timeout(self.timeout, command.query_async(&mut connection.client)).await;
        let name = &server.shared.name;
        let value = reply.map_err(|_| timed_out(name))?.map_err(|error| store_error(name, &error))?;
        if connection.is_borrowed() {
            connection.give_back();
        } else {
            self.connection = Some(connection);
        }
        Ok(value)
    }
}
