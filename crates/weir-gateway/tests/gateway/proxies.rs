//! The recipes in `proxies/`, on the real programs. Only their ports are changed.

use std::{fs, net::SocketAddr, process::Command, sync::atomic::Ordering::SeqCst};

use tempfile::TempDir;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpSocket,
};
use weir_tests::{Nginx, Process, free_port, until};

use super::{Gateway, folder_with, mirror};

const RULES: &str =
    "[[limit]]\nname = 'login'\nrate = '3/day'\npaths = '/login'\nmethods = 'POST'\nhosts = 'a.example'";

struct Stack {
    weir: Gateway,
    app: SocketAddr,
    reached: std::sync::Arc<std::sync::atomic::AtomicUsize>,
    port: u16,
}

impl Stack {
    async fn start() -> Self {
        let sample = include_str!("../../../../proxies/weir.toml").replace(":8082", ":0");
        let weir = Gateway::launch(&format!("{sample}\n{RULES}"), |_| {});
        let (app, reached) = mirror().await;
        Self { weir, app, reached, port: free_port() }
    }

    fn with_ports(&self, recipe: &str) -> String {
        let ports = [
            (8000, self.port),
            (3000, self.app.port()),
            (8082, self.weir.site.address.port()),
            (8083, free_port()),
        ];
        ports
            .iter()
            .fold(recipe.to_owned(), |text, (old, new)| text.replace(&format!(":{old}"), &format!(":{new}")))
    }

    /// Runs a proxy in a folder that has its recipe, and that takes whatever it saves.
    fn run(&self, name: &str, recipe: &str, command: &mut Command) -> (Process, TempDir) {
        let folder = folder_with(&[(name, &self.with_ports(recipe))]);
        let homes = ["HOME", "XDG_CONFIG_HOME", "XDG_DATA_HOME"].map(|name| (name, folder.path()));
        let mut process = Process::spawn(command.current_dir(&folder).envs(homes));
        process.wait_for_port(self.port);
        (process, folder)
    }

    /// The reply, in lower case, to a request from the address 127.0.0.`client`.
    async fn send(&self, client: u8, line: &str, headers: &str) -> String {
        let socket = TcpSocket::new_v4().unwrap();
        socket.bind(([127, 0, 0, client], 0).into()).unwrap();
        let (mut stream, mut reply) =
            (socket.connect(([127, 0, 0, 1], self.port).into()).await.unwrap(), String::new());
        let request = format!(
            "{line} HTTP/1.1\r\nHost: a.example\r\nConnection: close\r\n{headers}Content-Length: 2\r\n\r\nhi"
        );
        stream.write_all(request.as_bytes()).await.unwrap();
        stream.read_to_string(&mut reply).await.unwrap();
        reply.to_lowercase()
    }

    async fn status(&self, client: u8, line: &str, headers: &str) -> u16 {
        self.send(client, line, headers).await[9..12].parse().unwrap()
    }

    async fn keeps_its_promises(&mut self, sends_quota_headers: bool, without_weir: u16) {
        until("the proxy has its routes", async || self.status(9, "GET /", "").await == 200).await;
        let before = self.reached.load(SeqCst);
        for remaining in [2, 1, 0] {
            let reply = self.send(2, "POST /login?next=/", "").await;
            assert!(reply.contains(r#""body":"hi""#) && reply.contains("post /login?next=/"), "{reply}");
            assert_eq!(
                reply.contains(&format!("ratelimit-remaining: {remaining}\r\n")),
                sends_quota_headers,
                "{reply}"
            );
        }
        let reply = self.send(2, "POST /login", "").await;
        assert!(reply.starts_with("http/1.1 429") && reply.contains("retry-after: 8"), "{reply}");
        assert_eq!(self.reached.load(SeqCst), before + 3);

        let forged = "X-Forwarded-For: 127.0.0.3\r\nX-Real-IP: 127.0.0.3\r\nX-Forwarded-Host: b.example\r\n\
                      X-Forwarded-Uri: /\r\nX-Forwarded-Method: GET\r\nX-Original-URI: /\r\nX-Original-Method: GET\r\n";
        for (client, headers) in [(4, forged), (3, "")] {
            for status in [200, 200, 200, 429] {
                assert_eq!(self.status(client, "POST /login", headers).await, status, "{headers}");
            }
        }
        // A proxy drops the headers that `Connection` names, or refuses the request.
        for _ in 0..4 {
            self.send(2, "POST /login", "Connection: x-forwarded-for, x-forwarded-uri\r\n").await;
        }
        assert_eq!(self.reached.load(SeqCst), before + 9);

        self.weir.process.kill();
        for _ in 0..3 {
            assert_eq!(self.status(2, "POST /login", "").await, without_weir);
        }
    }
}

const NGINX: &str = include_str!("../../../../proxies/nginx.conf");

#[tokio::test(flavor = "multi_thread")]
async fn nginx() {
    let mut stack = Stack::start().await;
    let _nginx = Nginx::with(stack.port, "1", &stack.with_ports(NGINX));
    stack.keeps_its_promises(true, 200).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn nginx_charges_once_for_a_request_that_it_redirects_inside() {
    let stack = Stack::start().await;
    let redirecting =
        "location = /login { try_files /absent /index; }\nlocation = /private { deny all; }\nlocation / {";
    let _nginx = Nginx::with(stack.port, "1", &stack.with_ports(NGINX).replace("location / {", redirecting));
    for remaining in [2, 1, 0] {
        let reply = stack.send(2, "POST /login", "").await;
        assert!(
            reply.contains("post /index") && reply.contains(&format!("ratelimit-remaining: {remaining}\r\n")),
            "{reply}"
        );
    }
    assert_eq!(stack.status(2, "POST /login", "").await, 429);
    assert_eq!(stack.status(2, "GET /private", "").await, 403);
}

#[tokio::test(flavor = "multi_thread")]
async fn caddy() {
    let mut stack = Stack::start().await;
    let mut command = Command::new("caddy");
    command.arg("run").env("CADDY_ADMIN", format!("127.0.0.1:{}", free_port()));
    let _caddy = stack.run("Caddyfile", include_str!("../../../../proxies/Caddyfile"), &mut command);
    stack.keeps_its_promises(true, 200).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn traefik() {
    let mut stack = Stack::start().await;
    let mut command = Command::new("traefik");
    command.args(["--global.checkNewVersion=false", "--providers.file.filename=routes.yaml"]);
    command.arg(format!("--entryPoints.web.address=127.0.0.1:{}", stack.port));
    // This client stands for a load balancer, which passes on whatever its own clients forge.
    command.arg("--entryPoints.web.forwardedHeaders.trustedIPs=127.0.0.4");
    let _traefik = stack.run("routes.yaml", include_str!("../../../../proxies/traefik.yaml"), &mut command);
    stack.keeps_its_promises(false, 500).await;
}

/// Neither Debian nor conda-forge has Envoy.
#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs envoy on the PATH"]
async fn envoy() {
    let mut stack = Stack::start().await;
    let recipe =
        fs::read_to_string(concat!(env!("CARGO_MANIFEST_DIR"), "/../../proxies/envoy.yaml")).unwrap();
    let mut command = Command::new("envoy");
    command.args(["--config-path", "envoy.yaml", "--disable-hot-restart", "--concurrency", "1"]);
    let _envoy = stack.run("envoy.yaml", &recipe.replace("port_value: ", "\"port_value\":"), &mut command);
    stack.keeps_its_promises(true, 200).await;
}
