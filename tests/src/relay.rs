use std::{
    io::{self, Read, Write},
    net::{Shutdown, TcpListener, TcpStream},
    sync::{Arc, mpsc},
    thread,
    time::{Duration, Instant},
};

use parking_lot::Mutex;

/// What a [`Relay`] does to the server's replies.
#[derive(Clone, Copy)]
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
}

/// A TCP proxy in front of a real server. It runs on threads, whose timers are finer than tokio's.
pub struct Relay {
    pub port: u16,
    fault: Arc<Mutex<Fault>>,
}

impl Relay {
    pub fn start(server: u16, fault: Fault) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let relay = Self { port: listener.local_addr().unwrap().port(), fault: Arc::new(Mutex::new(fault)) };
        let fault = Arc::downgrade(&relay.fault);
        thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let Some(fault) = fault.upgrade() else { return };
                thread::spawn(move || connect(client, server, &fault));
            }
        });
        relay
    }

    pub fn set(&self, fault: Fault) {
        *self.fault.lock() = fault;
    }

    pub fn url(&self) -> String {
        format!("redis://127.0.0.1:{}", self.port)
    }
}

fn connect(mut client: TcpStream, port: u16, fault: &Mutex<Fault>) -> io::Result<()> {
    let mut server = TcpStream::connect(("127.0.0.1", port))?;
    client.set_nodelay(true)?;
    server.set_nodelay(true)?;
    let (mut requests, mut to_server) = (client.try_clone()?, server.try_clone()?);
    thread::spawn(move || {
        let _ = io::copy(&mut requests, &mut to_server);
        to_server.shutdown(Shutdown::Both)
    });
    let (sender, replies) = mpsc::channel::<(Instant, Vec<u8>)>();
    thread::spawn(move || {
        for (due, bytes) in replies {
            thread::sleep(due.saturating_duration_since(Instant::now()));
            client.write_all(&bytes)?;
        }
        client.shutdown(Shutdown::Both)
    });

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
