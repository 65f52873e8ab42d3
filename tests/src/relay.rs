use std::{
    io::{self, Read, Write},
    net::{Shutdown, TcpListener, TcpStream},
    sync::{Arc, Weak, mpsc},
    thread,
    time::{Duration, Instant},
};

use parking_lot::Mutex;

type Sender = mpsc::Sender<(Instant, Vec<u8>)>;

/// What a [`Relay`] does. All but the last four touch only the server's replies.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    None,
    /// Holds each back for the first time, and up to the second more.
    Delay(Duration, Duration),
    /// Holds back only the first on each connection.
    SlowHandshake(Duration),
    /// Takes this long over each kilobyte, as a server with a backlog does.
    Trickle(Duration),
    /// Passes on half, and hangs up.
    Cut,
    /// Never sends anything again on the connection.
    Silence,
    /// Holds back each request and each reply for this long.
    Distance(Duration),
    /// Holds requests back for as long as it lasts, so that the server runs them late.
    Freeze,
    /// Hangs up on every connection, old or new, before it passes anything on.
    Down,
    /// Answers every command with this error, as a host does that counts commands.
    Refuse(&'static str),
}

/// A TCP proxy in front of a real server. It runs on threads, whose timers are finer than tokio's.
pub struct Relay {
    pub port: u16,
    fault: Arc<Mutex<Fault>>,
    clients: Arc<Mutex<Vec<Weak<TcpStream>>>>,
}

impl Relay {
    pub fn start(server: u16, fault: Fault) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let relay = Self {
            port: listener.local_addr().unwrap().port(),
            fault: Arc::new(Mutex::new(fault)),
            clients: Arc::default(),
        };
        let (fault, clients) = (Arc::downgrade(&relay.fault), relay.clients.clone());
        thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let Some(fault) = fault.upgrade() else { return };
                let (client, mut clients) = (Arc::new(client), clients.lock());
                if *fault.lock() != Fault::Down {
                    clients.push(Arc::downgrade(&client));
                    thread::spawn(move || connect(client, server, fault));
                }
            }
        });
        relay
    }

    pub fn set(&self, fault: Fault) {
        *self.fault.lock() = fault;
        if fault == Fault::Down {
            for client in self.clients.lock().drain(..).filter_map(|client| client.upgrade()) {
                let _ = client.shutdown(Shutdown::Both);
            }
        }
    }

    pub fn url(&self) -> String {
        format!("redis://127.0.0.1:{}", self.port)
    }
}

fn connect(client: Arc<TcpStream>, port: u16, fault: Arc<Mutex<Fault>>) -> io::Result<()> {
    let mut server = TcpStream::connect(("127.0.0.1", port))?;
    client.set_nodelay(true)?;
    server.set_nodelay(true)?;
    let (requests, to_server, its_fault) =
        (client.clone(), write_when_due(server.try_clone()?.into()), fault.clone());
    let sender = write_when_due(client);
    thread::spawn(move || forward(&requests, &to_server, &its_fault));

    let (mut buffer, mut first, mut silenced) = (vec![0; 1 << 16], true, false);
    loop {
        let mut room = buffer.len();
        if let Fault::Trickle(pause) = { *fault.lock() } {
            thread::sleep(pause);
            room = 1024;
        }
        let read = server.read(&mut buffer[..room])?;
        let fault = *fault.lock();
        let (delay, length) = match fault {
            Fault::Delay(delay, jitter) => (delay + jitter.mul_f64(fastrand::f64()), read),
            Fault::Distance(delay) => (delay, read),
            Fault::SlowHandshake(delay) if first => (delay, read),
            Fault::Cut => (Duration::ZERO, read / 2),
            _ => (Duration::ZERO, read),
        };
        (first, silenced) = (false, silenced || matches!(fault, Fault::Silence));
        if !silenced {
            let _ = sender.send((Instant::now() + delay, buffer[..length].to_vec()));
        }
        if read == 0 || length < read {
            return Ok(());
        }
    }
}

/// Hangs up after the last of the bytes, when the sender is dropped.
fn write_when_due(stream: Arc<TcpStream>) -> Sender {
    let (sender, chunks): (Sender, _) = mpsc::channel();
    thread::spawn(move || {
        let _ = chunks.into_iter().try_for_each(|(due, bytes)| {
            thread::sleep(due.saturating_duration_since(Instant::now()));
            (&*stream).write_all(&bytes)
        });
        stream.shutdown(Shutdown::Both)
    });
    sender
}

fn forward(mut client: &TcpStream, server: &Sender, fault: &Mutex<Fault>) -> io::Result<()> {
    let mut buffer = vec![0; 1 << 16];
    while let read @ 1.. = client.read(&mut buffer)? {
        while *fault.lock() == Fault::Freeze {
            thread::sleep(Duration::from_millis(1));
        }
        if let Fault::Refuse(error) = { *fault.lock() } {
            let mut commands = &buffer[..read];
            let mut parser = redis::Parser::new();
            while parser.parse_value(&mut commands).is_ok() {
                client.write_all(format!("-{error}\r\n").as_bytes())?;
            }
            continue;
        }
        let delay = if let Fault::Distance(delay) = *fault.lock() { delay } else { Duration::ZERO };
        let _ = server.send((Instant::now() + delay, buffer[..read].to_vec()));
    }
    Ok(())
}

/// Nothing stays frozen after a test.
impl Drop for Relay {
    fn drop(&mut self) {
        self.set(Fault::None);
    }
}
