//! Tests that run the real binary.

#![allow(clippy::unwrap_used)]

mod check;
mod commands;
mod lifecycle;
mod limiting;
mod never_off;
mod protocols;
mod proxying;
mod released;
mod slots;

use std::{
    fs,
    net::SocketAddr,
    path::PathBuf,
    process::Command,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
};

use axum::{Router, extract::Request};
use tempfile::TempDir;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};
use weir_tests::{
    PATIENCE, Process, until,
    web::{Site, serve},
};

fn weir() -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_weir"));
    command.env_remove("RUST_LOG");
    command
}

struct Gateway {
    process: Process,
    site: Site,
    folder: TempDir,
}

impl Gateway {
    fn start(upstream: SocketAddr, rest: &str) -> Self {
        Self::launch(&file(upstream, rest), |_| {})
    }

    fn launch(text: &str, adjust: impl FnOnce(&mut Command)) -> Self {
        let folder = tempfile::tempdir().unwrap();
        fs::write(folder.path().join("weir.toml"), text).unwrap();
        let mut command = weir();
        adjust(command.arg("serve").arg(folder.path().join("weir.toml")));
        let mut process = Process::spawn(&mut command);
        Self { site: Site::new(process.address_after("listening")), process, folder }
    }

    fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    async fn logs(&self, words: &str, times: usize) {
        until(&format!("the log has {words:?} {times} times"), async || {
            self.process.output().matches(words).count() >= times
        })
        .await;
    }

    /// Writes `bytes` to a new connection, and reads until it closes.
    async fn raw(&self, bytes: &str) -> String {
        let mut stream = TcpStream::connect(self.site.address).await.unwrap();
        let (mut reply, _) = (Vec::new(), stream.write_all(bytes.as_bytes()).await);
        let _ = tokio::time::timeout(PATIENCE, stream.read_to_end(&mut reply)).await.unwrap();
        String::from_utf8_lossy(&reply).into_owned()
    }
}

fn file(upstream: SocketAddr, rest: &str) -> String {
    format!("listen = '127.0.0.1:0'\nupstream = 'http://{upstream}'\n{rest}")
}

fn limit(rate: &str) -> String {
    format!("\n[[limit]]\nname = 'api'\nrate = '{rate}'\n")
}

/// An upstream that describes each request as JSON, and counts them.
async fn mirror() -> (SocketAddr, Arc<AtomicUsize>) {
    let count = Arc::new(AtomicUsize::new(0));
    let seen = count.clone();
    let describe = async move |request: Request| {
        seen.fetch_add(1, SeqCst);
        let (parts, body) = request.into_parts();
        let lines = |name| {
            Vec::from_iter(parts.headers.get_all(name).iter().map(|line| line.to_str().unwrap())).join(" | ")
        };
        let mut json: serde_json::Value =
            parts.headers.keys().map(|name| (name.as_str(), lines(name))).collect();
        json["line"] = format!("{} {}", parts.method, parts.uri).into();
        json["peer"] =
            parts.extensions.get::<axum::extract::ConnectInfo<SocketAddr>>().unwrap().to_string().into();
        json["body"] = String::from_utf8_lossy(&axum::body::to_bytes(body, 1 << 20).await.unwrap()).into();
        (
            [("connection", "x-hop"), ("x-hop", "1"), ("keep-alive", "timeout=5"), ("x-end", "1")],
            json.to_string(),
        )
    };
    (serve(Router::new().fallback(describe)).await, count)
}
