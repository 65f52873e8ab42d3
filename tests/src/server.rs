use std::{env, fs, path::Path, process::Command, time::Duration};

use redis::{FromRedisValue, RedisResult, Value};
use tempfile::TempDir;
use tower_weir::{Limiter, ManualClock};

use crate::{Process, block_until, free_port, patient};

/// A Redis server of the test's own. Tests steer it over its Unix socket.
pub struct Redis {
    pub port: u16,
    pub process: Process,
    folder: TempDir,
    flags: &'static [&'static str],
}

impl Redis {
    pub fn start() -> Self {
        Self::with("")
    }

    /// With these lines in its configuration.
    pub fn with(config: &str) -> Self {
        Self::launch(free_port(), config, &[])
    }

    /// One that keeps its data when it is killed.
    pub fn durable() -> Self {
        Self::with("appendonly yes\nappendfsync no")
    }

    pub fn on_port(port: u16, config: &str) -> Self {
        Self::launch(port, config, &[])
    }

    pub(crate) fn launch(port: u16, config: &str, flags: &'static [&'static str]) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let storage = if flags.is_empty() { "save \"\"\nrepl-diskless-sync-delay 0" } else { "" };
        let dir = folder.path().display();
        let config = format!(
            "port {port}\nbind 127.0.0.1\ndir {dir}\nunixsocket {dir}/redis.sock\n{storage}\n{config}\n"
        );
        fs::write(folder.path().join("redis.conf"), config).unwrap();
        let mut redis = Self { port, process: spawn(folder.path(), flags), folder, flags };
        redis.wait_until_ready();
        redis
    }

    pub fn restart(&mut self) {
        self.process.kill();
        self.process = spawn(self.folder.path(), self.flags);
        self.wait_until_ready();
    }

    /// Stops it as a service manager does, so that it saves its data, and starts it again.
    pub fn restart_cleanly(&mut self) {
        self.process.signal("TERM");
        block_until("Redis has stopped", || self.process.exit_status().is_some());
        self.restart();
    }

    pub fn url(&self) -> String {
        format!("redis://127.0.0.1:{}", self.port)
    }

    pub fn unix_url(&self) -> String {
        format!("unix://{}/redis.sock", self.folder.path().display())
    }

    pub fn limiter(&self) -> Limiter {
        patient().redis(self.url()).unwrap()
    }

    pub fn limiter_at(&self, clock: &ManualClock) -> Limiter {
        patient().clock(clock.clone()).redis(self.url()).unwrap()
    }

    /// A limiter in memory and one on this server.
    pub fn both_stores(&self, clock: &ManualClock) -> [Limiter; 2] {
        [patient().clock(clock.clone()).in_memory(), self.limiter_at(clock)]
    }

    pub fn connection(&self) -> RedisResult<redis::Connection> {
        let connection =
            redis::Client::open(self.unix_url())?.get_connection_with_timeout(Duration::from_secs(10))?;
        connection.set_read_timeout(Some(Duration::from_secs(30)))?;
        Ok(connection)
    }

    /// Runs a command that is written as words.
    pub fn try_get<T: FromRedisValue>(&self, command: &str) -> RedisResult<T> {
        redis::Cmd::new().arg(command.split(' ').collect::<Vec<_>>()).query(&mut self.connection()?)
    }

    #[track_caller]
    pub fn get<T: FromRedisValue>(&self, command: &str) -> T {
        self.try_get(command).unwrap()
    }

    #[track_caller]
    pub fn run(&self, command: &str) {
        self.get::<Value>(command);
    }

    /// One field of `INFO`.
    pub fn info(&self, field: &str) -> Option<String> {
        let info: String = self.try_get("INFO everything").ok()?;
        info.lines().find_map(|line| Some(line.strip_prefix(field)?.strip_prefix(':')?.to_owned()))
    }

    pub fn number(&self, field: &str) -> f64 {
        self.info(field).unwrap().parse().unwrap()
    }

    /// How often a command has run, scripts' calls included.
    pub fn calls(&self, command: &str) -> u64 {
        let stats = self.info(&format!("cmdstat_{command}")).unwrap_or_default();
        stats.split(['=', ',']).nth(1).map_or(0, |calls| calls.parse().unwrap())
    }

    pub fn script_calls(&self) -> u64 {
        self.calls("evalsha") + self.calls("eval")
    }

    /// The calls of the script that decides requests, once Redis has loaded it. Polls in the background do not count.
    pub fn decision_calls(&self) -> u64 {
        self.calls("evalsha")
    }

    /// Every key but the markers, the receipts, the log of lifts, the forms of keys and the activity, which hold no count.
    pub fn keys(&self) -> Vec<String> {
        let is_bookkeeping = |key: &String| {
            ["}:epoch", "}:receipt=", "}:lifts", "}:keyform=", "}:activity="]
                .iter()
                .any(|name| key.contains(name))
        };
        self.get::<Vec<String>>("KEYS *").into_iter().filter(|key| !is_bookkeeping(key)).collect()
    }

    /// These string keys as a fixture has them: in order, each with its bytes in hexadecimal.
    pub fn dump(&self, mut names: Vec<String>) -> String {
        names.sort();
        let line = |name: &String| {
            let bytes: Vec<u8> = self.get(&format!("GET {name}"));
            format!("{name} {}\n", String::from_iter(bytes.iter().map(|byte| format!("{byte:02x}"))))
        };
        names.iter().map(line).collect()
    }

    /// Sets the keys of a fixture.
    pub fn load(&self, fixture: &str) {
        for (name, hex) in fixture.lines().map(|line| line.split_once(' ').unwrap()) {
            let byte = |at| u8::from_str_radix(&hex[at..at + 2], 16).unwrap();
            let bytes = Vec::from_iter((0..hex.len()).step_by(2).map(byte));
            redis::cmd("SET").arg(name).arg(bytes).exec(&mut self.connection().unwrap()).unwrap();
        }
    }

    /// Whether the server knows this setting, which tells its version apart.
    pub fn has_setting(&self, name: &str) -> bool {
        !self.get::<Vec<String>>(&format!("CONFIG GET {name}")).is_empty()
    }

    pub fn is_primary(&self) -> bool {
        self.info("role").is_some_and(|role| role == "master")
    }

    pub(crate) fn is_synced_replica(&self) -> bool {
        self.info("master_link_status").is_some_and(|status| status == "up")
    }

    fn wait_until_ready(&mut self) {
        block_until("Redis answers", || {
            assert!(self.process.exit_status().is_none(), "Redis ended: {}", self.process.output());
            self.try_get::<String>("PING").map_or_else(|error| error.code() == Some("NOAUTH"), |_| true)
        });
    }
}

fn spawn(folder: &Path, flags: &[&str]) -> Process {
    let program = env::var_os("WEIR_REDIS_SERVER").unwrap_or_else(|| "redis-server".into());
    Process::spawn(Command::new(program).arg(folder.join("redis.conf")).args(flags))
}
