//! Hooks for Weir's own simulator, which replaces the network, the time and the randomness. They are not public API.
//!
//! The hooks belong to one thread, so that several simulations can run side by side. They do nothing on any other thread.

use std::{cell::RefCell, io, rc::Rc};

use futures_util::future::BoxFuture;
use redis::{AsyncConnectionConfig, ConnectionInfo, RedisResult, aio::MultiplexedConnection};
use tokio::io::DuplexStream;

/// Opens a simulated connection to an address such as `instance-1:6379`.
pub type Dial = Rc<dyn Fn(&str) -> BoxFuture<'static, io::Result<DuplexStream>>>;

struct Hooks {
    seed: u64,
    dial: Dial,
}

thread_local! {
    static HOOKS: RefCell<Option<Hooks>> = const { RefCell::new(None) };
}

/// From now on, limiters on this thread connect through `dial`, and take all their random numbers from `seed`.
pub fn install(seed: u64, dial: Dial) {
    fastrand::seed(seed);
    HOOKS.set(Some(Hooks { seed, dial }));
}

/// The seed of this thread's simulation, if it runs one.
pub(crate) fn seed() -> Option<u64> {
    HOOKS.with_borrow(|hooks| Some(hooks.as_ref()?.seed))
}

/// Connects through this thread's simulation, if it runs one.
pub(crate) async fn connect(
    info: &ConnectionInfo,
    config: &AsyncConnectionConfig,
) -> Option<RedisResult<MultiplexedConnection>> {
    let dialling = HOOKS.with_borrow(|hooks| Some((hooks.as_ref()?.dial)(&info.addr().to_string())))?;
    let connecting = async {
        let stream = dialling.await?;
        let (connection, driver) =
            MultiplexedConnection::new_with_config(info.redis_settings(), stream, config.clone()).await?;
        tokio::spawn(driver);
        Ok(connection)
    };
    Some(connecting.await)
}
