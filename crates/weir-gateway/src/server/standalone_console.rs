//! `weir console`: the console alone, for limits that other processes enforce.

use std::{io::Write, net::SocketAddr, path::PathBuf, sync::Arc, time::Duration};

use tokio::{
    signal::unix::{SignalKind, signal},
    time::timeout,
};
use tower_weir::{BoxError, internal};

use super::{listener::Listener, reload::Reloader, settings::Settings};
use crate::{
    console::{Access, Console, fresh_token},
    lifetime::Lifetime,
    plans::Notifier,
};

pub(crate) async fn run(path: PathBuf, listen: SocketAddr, is_read_only: bool) -> Result<(), BoxError> {
    let [mut terminate, mut interrupt] = [signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?];
    let reloader = Reloader::new(path.clone())?;
    let settings = Settings::load(&path)?;
    if !internal::uses_redis(&settings.config) {
        let fix = "add a [store], or add [console] so that `weir serve` serves it";
        return Err(format!(
            "the limits are counted in each gateway's memory, which this command cannot reach; {fix}"
        )
        .into());
    }
    // Usage that is recorded through the API can reach a threshold.
    let notifier = Arc::new(Notifier::default());
    notifier.update(&settings.plans);
    let limiter = notifier.limiter(&settings.config)?;

    let token = fresh_token()?;
    let access = Access::new(&token, is_read_only);
    let access_under = move |settings: &Settings| {
        let file_is_read_only = settings.console.as_ref().is_some_and(|console| console.access.is_read_only);
        Access { is_read_only: is_read_only || file_is_read_only, ..access.clone() }
    };
    let console = Console::new(settings.catalog(&limiter), access_under(&settings));
    let listener = Listener::bind(listen)?;
    let address = listener.address;
    let lifetime = Lifetime::default();
    let served = console.clone();
    listener.serve(&lifetime, move |peer| served.service(peer));
    let _ = writeln!(std::io::stdout(), "The console is at http://{address}/#token={token}");

    let own_limiter = limiter.clone();
    tokio::spawn(reloader.run(settings, move |settings| {
        notifier.update(&settings.plans);
        settings.config.renew_credentials(&own_limiter);
        console.update(settings.catalog(&own_limiter), access_under(settings));
        Ok(())
    }));
    tokio::select! { _ = terminate.recv() => {}, _ = interrupt.recv() => {} }
    let _ = timeout(Duration::from_secs(2), lifetime.drain()).await;
    limiter.flush().await;
    Ok(())
}
