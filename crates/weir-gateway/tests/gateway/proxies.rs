//! The recipes in `proxies/`, on the real programs, inside the settings that a team already has.

use std::{fs, net::SocketAddr, process::Command, sync::atomic::Ordering::SeqCst};

use futures_util::future::join_all;
use tempfile::TempDir;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpSocket,
};
use weir_tests::{Nginx, Process, free_port, until, web::Site};

use super::{Gateway, folder_with, mirror, same_everywhere};

const RULES: &str = "[[limit]]\nname = 'login'\nrate = '3/day'\npaths = '/login'\nmethods = 'POST'\nhosts = 'a.example'\n\
[[limit]]\nname = 'slow'\nrate = '1/20s'\npaths = '/slow'\nmax_wait = '10min'\n\
[response]\nheaders = ['draft-8', 'x-ratelimit']";

/// This client stands for a load balancer, which passes on whatever its own clients forge.
const BALANCER: &str = "127.0.0.4";

struct Stack {
    weir: Gateway,
    app: SocketAddr,
    reached: std::sync::Arc<std::sync::atomic::AtomicUsize>,
    port: u16,
}

impl Stack {
    async fn start() -> Self {
        let sample = include_str!("../../../../proxies/weir.toml")
            .replace(":8082", ":0")
            .replace("100/min", "9000/min");
        let weir = Gateway::launch(&format!("{sample}\n{RULES}\n{}", same_everywhere::RULES), |_| {});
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
        // A proxy may refuse a request before it has read all of it.
        let _ = stream.write_all(request.as_bytes()).await;
        let _ = stream.read_to_string(&mut reply).await;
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
            let quota = [
                format!("x-ratelimit-remaining: {remaining}\r\n"),
                format!("\"login\";r={remaining}"),
                "\"login\";q=3".to_owned(),
            ];
            assert_eq!(quota.map(|line| reply.contains(&line)), [sends_quota_headers; 3], "{reply}");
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
        // Nor does a head that is too much for Weir pass, or open the gate for the next request.
        let many: String = (0..150).map(|n| format!("x-{n}: 1\r\n")).collect();
        for size in [7_000, 40_000, 70_000, 300_000].repeat(6) {
            self.send(2, &format!("POST /login?{}", "a".repeat(size)), "").await;
            self.send(2, "POST /login", &format!("{many}x-long: {}\r\n", "a".repeat(size))).await;
            assert_eq!(self.status(2, "POST /login", "").await, 429);
        }
        for line in ["POST /x#/../login", "POST http://é.xn--0/login#"] {
            assert!(!self.send(2, line, "").await.starts_with("http/1.1 200"), "{line}");
            assert_eq!(self.status(2, "POST /login", "").await, 429);
        }
        assert_eq!(self.reached.load(SeqCst), before + 9);

        let waiting = join_all((0..20).map(|_| self.status(5, "GET /slow", ""))).await;
        assert_eq!(waiting.iter().filter(|status| **status == 429).count(), 19, "{waiting:?}");
        let site = Site::new(([127, 0, 0, 1], self.port).into());
        same_everywhere::answers_the_table("recipe", async |line, headers| {
            site.send(line, headers, ()).await.status
        })
        .await;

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
    let team = format!(
        "proxy_cache_path cache keys_zone=all:1m; proxy_cache all; proxy_cache_valid any 1m; \
 proxy_ignore_headers Cache-Control; proxy_intercept_errors on; error_page 500 502 503 504 /50x.html; \
 satisfy any; allow 127.0.0.0/8; large_client_header_buffers 8 512k; set_real_ip_from 127.0.0.9; \
 real_ip_header X-Forwarded-For;\n{}",
        stack
            .with_ports(NGINX)
            .replace("location / {", "location / { error_page 404 /404.html; proxy_cache off;")
    );
    let _nginx = Nginx::with(stack.port, "1", &team);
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
            reply.contains("post /index")
                && reply.contains(&format!("x-ratelimit-remaining: {remaining}\r\n")),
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
    let recipe = include_str!("../../../../proxies/Caddyfile").replacen(
        "\tinvoke",
        "\thandle_errors {\n\t\trespond oops\n\t}\n\thandle /slow {\n\t\trespond ok\n\t}\n\tinvoke",
        1,
    );
    let team = format!("{{\n\tservers {{\n\t\ttrusted_proxies static {BALANCER}\n\t}}\n}}\n{recipe}");
    let _caddy = stack.run("Caddyfile", &team, &mut command);
    stack.keeps_its_promises(true, 200).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn traefik_with_the_recipe_under_its_own_name() {
    let mut stack = Stack::start().await;
    let mut command = Command::new("traefik");
    command.arg("--providers.file.filename=traefik.yaml");
    let recipe = include_str!("../../../../proxies/traefik.yaml").replace("[]", &format!("[{BALANCER}]"));
    let _traefik = stack.run("traefik.yaml", &recipe, &mut command);
    stack.keeps_its_promises(false, 500).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn traefik_with_a_static_configuration_of_its_own() {
    let mut stack = Stack::start().await;
    let mut command = Command::new("traefik");
    command.args(["--global.checkNewVersion=false", "--providers.file.filename=routes.yaml"]);
    command.arg(format!("--entryPoints.web.address=127.0.0.1:{}", stack.port));
    command.arg(format!("--entryPoints.web.forwardedHeaders.trustedIPs={BALANCER}"));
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
