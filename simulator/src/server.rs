//! One real Redis, in simulated time. Every call to it blocks the thread, so the simulated time cannot move meanwhile.

use std::{
    collections::BTreeMap,
    env, fs,
    process::{Child, Command, Stdio},
    thread,
    time::{Duration, Instant},
};

use redis::{Cmd, Connection, FromRedisValue, Value, cmd};
use tempfile::TempDir;

pub type Bytes = Vec<u8>;

/// A reply, or the text of an error.
pub type Reply = Result<Value, String>;

/// Each key with its dump and its expiry.
#[derive(Clone, Default)]
pub struct Snapshot(Vec<(Bytes, Bytes, Option<u64>)>);

impl Snapshot {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

/// The process. One thread uses it for one run after another.
pub struct Process {
    _child: KillOnDrop,
    connection: Connection,
    /// For the hash of each script that a limiter has sent, the hash of that script inside the shim.
    shimmed: BTreeMap<Bytes, String>,
    _folder: TempDir,
}

impl Process {
    /// Starts the program that `WEIR_REDIS_SERVER` names, or else `redis-server`, on a Unix socket.
    pub fn start() -> Self {
        let folder = tempfile::tempdir().expect("cannot make a folder for Redis");
        let socket = folder.path().join("redis.sock");
        let log = folder.path().join("redis.log");
        let mut command = Command::new(env::var_os("WEIR_REDIS_SERVER").unwrap_or("redis-server".into()));
        command.args(["--port", "0", "--save", "", "--unixsocket"]).arg(&socket).arg("--logfile").arg(&log);
        let child = command.current_dir(&folder).stdin(Stdio::null()).spawn();
        let child = KillOnDrop(child.expect("cannot start Redis; use tests/simulate, which installs it"));

        let client = redis::Client::open(format!("unix://{}", socket.display())).expect("a valid URL");
        let start = Instant::now();
        loop {
            if let Ok(connection) = client.get_connection() {
                return Self { _child: child, connection, shimmed: BTreeMap::new(), _folder: folder };
            }
            assert!(start.elapsed().as_secs() < 60, "Redis did not start: {:?}", fs::read_to_string(&log));
            thread::sleep(Duration::from_millis(5));
        }
    }

    fn send(&mut self, command: &Cmd) -> Reply {
        command.query(&mut self.connection).map_err(|error| match error.code() {
            Some(code) => format!("{code} {}", error.detail().unwrap_or_default()),
            None => panic!("Redis has gone: {error}"),
        })
    }

    fn query<T: FromRedisValue>(&mut self, command: &Cmd) -> T {
        command.query(&mut self.connection).expect("Redis refused one of the simulator's own commands")
    }
}

struct KillOnDrop(Child);

impl Drop for KillOnDrop {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

/// The server as the instances of one run see it.
pub struct Server<'a> {
    process: &'a mut Process,
    expiries: BTreeMap<Bytes, u64>,
    has_script: bool,
    is_full: bool,
    is_durable: bool,
    evicts: bool,
    restarts: u64,
    evicted_keys: u64,
}

impl<'a> Server<'a> {
    /// An empty server.
    pub fn new(process: &'a mut Process, is_durable: bool, evicts: bool) -> Self {
        let mut server = Self {
            process,
            expiries: BTreeMap::new(),
            has_script: false,
            is_full: true,
            is_durable,
            evicts,
            restarts: 0,
            evicted_keys: 0,
        };
        server.restore(&Snapshot::default());
        server
    }

    pub fn run(&mut self, words: &[Bytes], now: u64) -> Reply {
        let bulk = |text: String| Value::BulkString(text.into_bytes());
        match (&words[0][..], &words[1..]) {
            (b"TIME", _) => {
                Ok(Value::Array(vec![bulk((now / 1000).to_string()), bulk((now % 1000 * 1000).to_string())]))
            }
            (b"INFO", _) => Ok(bulk(self.info())),
            (b"EVAL", [text, arguments @ ..]) => {
                self.has_script |= text == weir_lua::SCRIPT.as_bytes();
                let hash = self.load(text);
                self.run_script(&hash, arguments, now)
            }
            (b"EVALSHA", _) if !self.has_script => Err("NOSCRIPT No matching script.".to_owned()),
            (b"EVALSHA", [hash, arguments @ ..]) => self.run_script(hash, arguments, now),
            (name, arguments) => {
                if name == b"DEL" {
                    self.expiries.retain(|key, _| !arguments.contains(key));
                }
                self.process.send(Cmd::new().arg(words))
            }
        }
    }

    /// Deletes the keys whose time has come, and returns each with the time at which it expired.
    pub fn expire(&mut self, now: u64) -> Vec<(Bytes, u64)> {
        let expired = self.expiries.iter().filter(|(_, expiry)| **expiry < now);
        let expired = Vec::from_iter(expired.map(|(key, expiry)| (key.clone(), *expiry)));
        expired.iter().for_each(|(key, _)| self.delete(key));
        expired
    }

    /// Evicts one of the keys that have an expiry.
    pub fn evict(&mut self, choice: usize) -> Option<Bytes> {
        let key = self.expiries.keys().nth(choice % self.expiries.len().max(1))?.clone();
        self.delete(&key);
        self.evicted_keys += 1;
        Some(key)
    }

    /// A full server refuses every command that would need more memory.
    pub fn set_full(&mut self, is_full: bool) {
        if self.is_full != is_full {
            self.is_full = is_full;
            self.process.query::<()>(cmd("CONFIG").arg("SET").arg("maxmemory").arg(u8::from(is_full)));
        }
    }

    pub fn forget_script(&mut self) {
        self.has_script = false;
    }

    /// Restarts with the data of the `snapshot`, or else with all the data.
    pub fn restart(&mut self, snapshot: Option<&Snapshot>) {
        self.restarts += 1;
        self.forget_script();
        if let Some(snapshot) = snapshot {
            self.restore(snapshot);
        }
    }

    pub fn snapshot(&mut self) -> Snapshot {
        let keys = self.keys();
        let dump = |key: Bytes| {
            let dumped = self.process.query(cmd("DUMP").arg(&key));
            let expiry = self.expiries.get(&key).copied();
            (key, dumped, expiry)
        };
        Snapshot(Vec::from_iter(keys.into_iter().map(dump)))
    }

    pub fn keys(&mut self) -> Vec<Bytes> {
        let mut keys: Vec<Bytes> = self.process.query(cmd("KEYS").arg("*"));
        keys.sort();
        keys
    }

    fn restore(&mut self, snapshot: &Snapshot) {
        self.set_full(false);
        self.process.query::<()>(&cmd("FLUSHALL"));
        self.expiries.clear();
        for (key, dumped, expiry) in &snapshot.0 {
            self.process.query::<()>(cmd("RESTORE").arg(key).arg(0).arg(dumped));
            self.expiries.extend(expiry.map(|expiry| (key.clone(), expiry)));
        }
    }

    pub fn delete(&mut self, key: &[u8]) {
        self.expiries.remove(key);
        self.process.query::<()>(cmd("DEL").arg(key));
    }

    /// Loads a script inside the shim, and returns the hash by which limiters know it.
    fn load(&mut self, text: &[u8]) -> Bytes {
        let text = String::from_utf8_lossy(text);
        let hash = redis::Script::new(&text).get_hash().as_bytes().to_vec();
        if !self.process.shimmed.contains_key(&hash) {
            let shimmed = include_str!("shim.lua").replace("-- SCRIPT\n", &format!("{text}\n"));
            // A full server may refuse to load a script.
            let was_full = self.is_full;
            self.set_full(false);
            let loaded = self.process.query(cmd("SCRIPT").arg("LOAD").arg(shimmed));
            self.set_full(was_full);
            self.process.shimmed.insert(hash.clone(), loaded);
        }
        hash
    }

    fn run_script(&mut self, hash: &[u8], arguments: &[Bytes], now: u64) -> Reply {
        let mut command = cmd("EVALSHA");
        command.arg(&self.process.shimmed[hash]).arg(arguments).arg(now);
        let reply = self.process.send(&command)?;
        let (result, lifetimes): (Value, Vec<(Bytes, i64)>) =
            redis::from_redis_value(reply).expect("the shim's reply");
        for (key, lifetime) in lifetimes {
            match u64::try_from(lifetime) {
                Ok(lifetime) => self.expiries.insert(key, now + lifetime),
                Err(_) => self.expiries.remove(&key),
            };
        }
        Ok(result)
    }

    /// The real reply would differ from run to run.
    fn info(&self) -> String {
        let policy = if self.evicts { "allkeys-lru" } else { "noeviction" };
        format!(
            "redis_version:7.0.0\r\nrun_id:{}\r\naof_enabled:{}\r\nmaxmemory:1000000\r\nmaxmemory_policy:{policy}\r\n\
             evicted_keys:{}\r\n",
            self.restarts,
            u8::from(self.is_durable),
            self.evicted_keys,
        )
    }
}
