//! A client that has gone holds no slot, and one that stays holds no more files than it was given.

use std::{
    fs,
    net::SocketAddr,
    process::Command,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
};

use futures_util::future::join_all;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
};
use weir_tests::{Process, until, web::Site};

use super::{Gateway, file, folder_with, limit};

const WEBSOCKET: &str = "GET /chat HTTP/1.1\r\nHost: a\r\nConnection: upgrade\r\nUpgrade: websocket\r\n\r\n";

/// An upstream that answers `/` alone, starts what else it can, and never closes. It counts those other requests.
async fn stubborn() -> (SocketAddr, Arc<AtomicUsize>) {
    let (listener, count) = (TcpListener::bind("127.0.0.1:0").await.unwrap(), Arc::new(AtomicUsize::new(0)));
    let (address, seen) = (listener.local_addr().unwrap(), count.clone());
    let answer = async move |mut stream: TcpStream| {
        let mut head = [0; 4096];
        let length = stream.read(&mut head).await.unwrap_or(0);
        let reply = match String::from_utf8_lossy(&head[..length]).split(' ').nth(1) {
            Some("/") | None => {
                return drop(stream.write_all(b"HTTP/1.1 204 OK\r\nConnection: close\r\n\r\n").await);
            }
            Some("/chat") => "HTTP/1.1 101 OK\r\nConnection: upgrade\r\nUpgrade: websocket\r\n\r\n",
            Some("/stream") => "HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n",
            Some(_) => "",
        };
        let _ = stream.write_all(reply.as_bytes()).await;
        seen.fetch_add(1, SeqCst);
        std::future::pending().await
    };
    tokio::spawn(async move {
        while let Ok((stream, _)) = listener.accept().await {
            let answer = answer.clone();
            tokio::spawn(async move { answer(stream).await });
        }
    });
    (address, count)
}

#[tokio::test(flavor = "multi_thread")]
async fn a_slot_is_freed_however_its_client_hangs_up() {
    let (upstream, reached) = stubborn().await;
    let gateway = Gateway::start(upstream, &format!("upstream_timeout = '1h'{}", limit("1 concurrent")));
    let get = |path: &str| format!("GET {path} HTTP/1.1\r\nHost: a\r\n\r\n");
    let requests = ["/silent", "/stream"].map(|path| [get(path) + "\r\n", get(path) + &get("/")]);
    for (before, request) in requests.concat().iter().map(String::as_str).chain([WEBSOCKET]).enumerate() {
        let mut client = TcpStream::connect(gateway.site.address).await.unwrap();
        client.write_all(request.as_bytes()).await.unwrap();
        until("the upstream has it", async || reached.load(SeqCst) > before).await;
        assert_eq!(gateway.site.get("/").await.status, 429);
        // Only the sending half, as closing with an unread answer would send a reset, which is easier to notice.
        client.shutdown().await.unwrap();
        until(request, async || gateway.site.get("/").await.status == 204).await;
    }
}

#[cfg(target_os = "linux")]
#[tokio::test(flavor = "multi_thread")]
async fn websockets_and_streams_leave_files_for_a_reload() {
    for is_http2 in [false, true] {
        let (upstream, reached) = stubborn().await;
        let folder = folder_with(&[("weir.toml", &file(upstream, &limit("9000/day")))]);
        let mut command = Command::new("sh");
        command.args(["-c", "ulimit -n 256 && exec \"$0\" serve weir.toml", env!("CARGO_BIN_EXE_weir")]);
        let mut process = Process::spawn(command.current_dir(&folder));
        let gateway = Gateway { site: Site::new(process.address_after("listening")), process, folder };
        let sites = [(); 2].map(|()| Site::http2(gateway.site.address));
        let open = async |n: usize| {
            if is_http2 {
                sites[n % 2].get("/silent").await;
            } else {
                let mut client = TcpStream::connect(gateway.site.address).await.unwrap();
                client.write_all(WEBSOCKET.as_bytes()).await.unwrap();
                std::future::pending::<()>().await;
            }
        };
        let check = async {
            gateway.logs("allows no more connections", 1).await;
            until("the upstream has its share", async || reached.load(SeqCst) > 40).await;
            fs::write(gateway.path("weir.toml"), file(upstream, &limit("8000/day"))).unwrap();
            gateway.logs("reloaded", 1).await;
            assert!(fs::read_dir(format!("/proc/{}/fd", gateway.process.id())).unwrap().count() < 250);
        };
        tokio::select! {
            _ = join_all((0..400).map(open)) => panic!("{}", gateway.process.output()),
            () = check => {}
        }
    }
}
