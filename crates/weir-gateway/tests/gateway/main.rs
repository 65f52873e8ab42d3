//! Tests that run the real binary.

#![allow(clippy::panic, clippy::unwrap_used)]

mod blocking;
mod check;
mod collected;
mod commands;
mod console;
#[cfg(feature = "envoy")]
mod envoy;
mod forward_auth;
mod hang_ups;
mod lifecycle;
mod limiting;
mod lost_answers;
#[cfg(feature = "envoy")]
mod manual;
mod monitoring;
mod never_off;
mod on_call;
mod pressure;
mod protocols;
#[cfg(target_os = "linux")]
mod proxies;
mod proxying;
mod recover;
mod released;
mod replay;
mod restarts;
mod same_everywhere;
mod selling;
mod slots;
mod strictness;
mod usage;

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
        Self::in_folder(folder_with(&[("weir.toml", text)]), adjust)
    }

    fn in_folder(folder: TempDir, adjust: impl FnOnce(&mut Command)) -> Self {
        let mut command = weir();
        adjust(command.arg("serve").arg(folder.path().join("weir.toml")));
        let mut process = Process::spawn(&mut command);
        Self { site: Site::new(process.address_after("listening")), process, folder }
    }

    fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    /// Runs a command on this gateway's file.
    fn command(&self, line: &str) -> Output {
        run_in(&self.folder, line)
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

fn folder_with(files: &[(&str, &str)]) -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    for (name, text) in files {
        let path = folder.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
    }
    folder
}

/// What a command has printed.
#[derive(Debug)]
struct Output {
    code: i32,
    out: String,
    err: String,
}

impl Output {
    fn of(command: &mut Command) -> Self {
        let output = command.output().unwrap();
        let text = |bytes| String::from_utf8(bytes).unwrap();
        Self { code: output.status.code().unwrap(), out: text(output.stdout), err: text(output.stderr) }
    }

    #[track_caller]
    fn says(&self, code: i32, words: &[&str]) {
        let is_there = |word: &&str| self.out.contains(word) || self.err.contains(word);
        assert!(self.code == code && words.iter().all(is_there), "{self:?}");
    }

    #[track_caller]
    fn json(&self) -> serde_json::Value {
        serde_json::from_str(&self.out).unwrap_or_else(|_| panic!("{self:?}"))
    }
}

/// Runs a `line` such as `top --json`, with the folder's weir.toml as the command's file.
fn run_in(folder: &TempDir, line: &str) -> Output {
    let mut words = line.split(' ');
    Output::of(weir().current_dir(folder).args(words.next()).arg("weir.toml").args(words))
}

fn store(redis: &weir_tests::Redis) -> String {
    format!("\n[store]\nurl = '{}'\ntimeout = '30s'\n", redis.url())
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
