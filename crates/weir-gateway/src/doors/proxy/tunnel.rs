//! An upgraded connection: bytes both ways, untouched.

use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use tower_weir::{BoxError, Permit};

pub(super) async fn run(downstream: OnUpgrade, upstream: OnUpgrade, _permit: Option<Permit>) {
    let copy = async {
        let (downstream, upstream) = tokio::try_join!(downstream, upstream)?;
        tokio::io::copy_bidirectional(&mut TokioIo::new(downstream), &mut TokioIo::new(upstream)).await?;
        Ok::<_, BoxError>(())
    };
    if let Err(error) = copy.await {
        tracing::debug!(%error, "a WebSocket ended badly");
    }
}
