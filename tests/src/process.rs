use std::{
    fs,
    net::{TcpListener, UdpSocket},
    ops::Range,
    process::{Child, Command, ExitStatus, Stdio},
};

use parking_lot::Mutex;
use tempfile::NamedTempFile;

use crate::block_until;

/// A port that is free, with its Cluster bus port. It lies below the ports that the kernel hands
/// out, so it stays free while a test restarts its server.
pub fn free_port() -> u16 {
    static RESERVED: Mutex<Range<u16>> = Mutex::new(0..0);
    let is_free = |port: u16| TcpListener::bind(("127.0.0.1", port)).is_ok();
    let mut reserved = RESERVED.lock();
    loop {
        if let Some(port) = reserved.find(|&port| is_free(port) && is_free(port + 10_000)) {
            return port;
        }
        *reserved = reserve_ports();
    }
}

/// Reserves some ports until this process ends, so that test processes can run side by side. The
/// reservation is a UDP socket on the first of them, which no other process can then bind.
fn reserve_ports() -> Range<u16> {
    const COUNT: u16 = 50;
    let reserve = |first: u16| Some((first, UdpSocket::bind(("127.0.0.1", first)).ok()?));
    let (first, socket) = (11_000..21_000).step_by(COUNT.into()).find_map(reserve).expect("no free port");
    std::mem::forget(socket);
    first..first + COUNT
}

/// A child process that is killed on drop, with its output in a file.
pub struct Process {
    child: Child,
    output: NamedTempFile,
}

impl Process {
    pub fn spawn(command: &mut Command) -> Self {
        let output = NamedTempFile::new().unwrap();
        let file = || fs::OpenOptions::new().append(true).open(output.path()).unwrap();
        let child = command.stdin(Stdio::null()).stdout(file()).stderr(file()).spawn();
        Self {
            child: child.unwrap_or_else(|error| panic!("cannot run {command:?}: {error}; use tests/run")),
            output,
        }
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    pub fn output(&self) -> String {
        String::from_utf8_lossy(&fs::read(self.output.path()).unwrap()).into_owned()
    }

    /// Waits for a line with `marker`, and gives the loopback address in it.
    pub fn address_after(&mut self, marker: &str) -> std::net::SocketAddr {
        let mut address = None;
        block_until(marker, || {
            assert!(self.exit_status().is_none(), "the process ended: {}", self.output());
            let output = self.output();
            let line =
                output.split_inclusive('\n').find(|line| line.contains(marker) && line.ends_with('\n'));
            address = line.and_then(|line| {
                let rest = &line[line.find("127.0.0.1:")?..];
                rest.split(|c: char| !c.is_ascii_digit() && !".:".contains(c)).next()?.parse().ok()
            });
            address.is_some()
        });
        address.unwrap()
    }

    pub fn wait_for_port(&mut self, port: u16) {
        block_until("the process listens", || {
            assert!(self.exit_status().is_none(), "the process ended: {}", self.output());
            std::net::TcpStream::connect(("127.0.0.1", port)).is_ok()
        });
    }

    pub fn signal(&self, name: &str) {
        let kill = Command::new("sh").args(["-c", &format!("kill -{name} {}", self.id())]).status();
        assert!(kill.unwrap().success());
    }

    pub fn exit_status(&mut self) -> Option<ExitStatus> {
        self.child.try_wait().unwrap()
    }

    pub fn kill(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
    }
}

/// The most bytes that a process has had resident, until it ends. Linux only.
pub fn peak_memory(id: u32) -> Option<u64> {
    let status = fs::read_to_string(format!("/proc/{id}/status")).ok()?;
    let kib = status
        .lines()
        .find_map(|line| line.strip_prefix("VmHWM:")?.trim_end_matches("kB").trim().parse::<u64>().ok());
    Some(kib? * 1024)
}
