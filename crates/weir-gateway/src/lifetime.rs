use tokio_util::{sync::CancellationToken, task::TaskTracker};

/// The connections and tunnels that a stop waits for.
#[derive(Clone, Default)]
pub(crate) struct Lifetime {
    pub(crate) tasks: TaskTracker,
    pub(crate) stopping: CancellationToken,
}

impl Lifetime {
    pub(crate) async fn drain(&self) {
        self.stopping.cancel();
        self.tasks.close();
        self.tasks.wait().await;
    }
}
