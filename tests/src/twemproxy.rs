use std::{fs, net::TcpStream, process::Command};

use tempfile::TempDir;

use crate::{Process, Redis, block_until, free_port};

/// A real twemproxy in front of three shards.
pub struct Twemproxy {
    pub port: u16,
    _process: Process,
    pub shards: Vec<Redis>,
    _folder: TempDir,
}

impl Twemproxy {
    /// It routes by what stands in braces, as Weir needs.
    pub fn start() -> Self {
        Self::with("hash_tag: \"{}\"")
    }

    /// With this line in its pool's configuration.
    pub fn with(line: &str) -> Self {
        let (folder, port) = (tempfile::tempdir().unwrap(), free_port());
        let shards = Vec::from_iter((0..3).map(|_| Redis::start()));
        let mut config = format!(
            "limits:\n  listen: 127.0.0.1:{port}\n  redis: true\n  hash: murmur\n  distribution: modula\n  {line}\n  servers:\n"
        );
        for shard in &shards {
            config += &format!("    - 127.0.0.1:{}:1\n", shard.port);
        }
        let file = folder.path().join("nutcracker.yml");
        fs::write(&file, config).unwrap();
        let mut command = Command::new("nutcracker");
        command.arg("-c").arg(file).args(["-a", "127.0.0.1", "-s", &free_port().to_string()]);
        let mut process = Process::spawn(&mut command);
        block_until("twemproxy listens", || {
            assert!(process.exit_status().is_none(), "twemproxy ended: {}", process.output());
            TcpStream::connect(("127.0.0.1", port)).is_ok()
        });
        Self { port, _process: process, shards, _folder: folder }
    }

    pub fn url(&self) -> String {
        format!("redis://127.0.0.1:{}", self.port)
    }
}
