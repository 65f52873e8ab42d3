use std::{fs, process::Command};

use tempfile::TempDir;

use crate::{Process, block_until, free_port};

/// A real nginx. It is asked to stop on drop, as killing it would leave its workers running.
pub struct Nginx {
    pub port: u16,
    process: Process,
    _folder: TempDir,
}

impl Nginx {
    /// With one server, whose only location has these lines.
    pub fn start(workers: &str, http: &str, location: &str) -> Self {
        let port = free_port();
        Self::with(
            port,
            workers,
            &format!("{http}\nserver {{ listen 127.0.0.1:{port} reuseport; location / {{ {location} }} }}"),
        )
    }

    /// With these lines in its `http` block, which make it listen on `port`.
    pub fn with(port: u16, workers: &str, http: &str) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let paths = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
            .map(|kind| format!("{kind}_temp_path {kind};"))
            .concat();
        let config = format!(
            "daemon off; pid pid; error_log stderr; worker_processes {workers}; events {{ worker_connections 4096; }}\n\
             http {{ access_log off; keepalive_requests 1000000000; client_body_buffer_size 8m; {paths}\n{http}\n}}"
        );
        fs::write(folder.path().join("nginx.conf"), config).unwrap();
        let mut command = Command::new("nginx");
        let mut process =
            Process::spawn(command.arg("-p").arg(folder.path()).args(["-c", "nginx.conf", "-e", "stderr"]));
        process.wait_for_port(port);
        Self { port, process, _folder: folder }
    }

    /// One that answers 200, or 429 beyond this rate and burst.
    pub fn limiting(per_second: u32, burst: u32) -> Self {
        let zone =
            format!("limit_req_zone $server_port zone=api:1m rate={per_second}r/s; limit_req_status 429;");
        // `return` would answer before the limit is asked.
        Self::start("1", &zone, &format!("limit_req zone=api burst={burst} nodelay; empty_gif;"))
    }
}

impl Drop for Nginx {
    fn drop(&mut self) {
        self.process.signal("TERM");
        block_until("nginx stops", || self.process.exit_status().is_some());
    }
}
