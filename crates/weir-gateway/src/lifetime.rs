use std::time::Duration;

use tokio::time::timeout;
use tokio_util::{sync::CancellationToken, task::TaskTracker};

/// The connections and tunnels that a stop waits for.
#[derive(Clone, Default)]
pub(crate) struct Lifetime {
    pub(crate) tasks: TaskTracker,
    pub(crate) stopping: CancellationToken,
    /// The time to finish requests is over.
    pub(crate) cutting_off: CancellationToken,
}

impl Lifetime {
    pub(crate) async fn drain(&self) {
        self.stopping.cancel();
        self.tasks.close();
        self.tasks.wait().await;
    }

    /// Ends the requests that are left, so that each is settled at what it has cost so far. WebSockets end with the process.
    pub(crate) async fn cut_off(&self) {
        self.cutting_off.cancel();
        let _ = timeout(Duration::from_millis(250), self.tasks.wait()).await;
    }
}
