//! An upgraded connection: bytes both ways, untouched.

use std::{io, pin::pin, time::Duration};

use futures_util::future::select;
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use tokio::{
    io::{AsyncRead, AsyncWrite, AsyncWriteExt, copy, split},
    time::timeout,
};
use tower_weir::BoxError;

/// Once one side has closed, the other has this long for its last words. Some never close by themselves.
const LAST_WORDS: Duration = Duration::from_secs(1);

/// What is `_held` stays taken until the tunnel ends.
pub(super) async fn run(downstream: OnUpgrade, upstream: OnUpgrade, _held: impl Send) {
    let both_ways = async {
        let (downstream, upstream) = tokio::try_join!(downstream, upstream)?;
        let (from_client, to_client) = split(TokioIo::new(downstream));
        let (from_upstream, to_upstream) = split(TokioIo::new(upstream));
        let up = pin!(one_way(from_client, to_upstream));
        let down = pin!(one_way(from_upstream, to_client));
        let (ended, other) = select(up, down).await.factor_first();
        ended?;
        timeout(LAST_WORDS, other).await.unwrap_or(Ok(()))?;
        Ok::<_, BoxError>(())
    };
    if let Err(error) = both_ways.await {
        tracing::debug!(%error, "a WebSocket ended badly");
    }
}

async fn one_way(mut from: impl AsyncRead + Unpin, mut to: impl AsyncWrite + Unpin) -> io::Result<()> {
    copy(&mut from, &mut to).await?;
    to.shutdown().await
}
