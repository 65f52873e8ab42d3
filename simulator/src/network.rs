//! The links between the instances and Redis, which delay, hold, refuse and cut traffic.
//!
//! A packet is all that an instance wrote to one connection at one instant. As over TCP, the packets of a connection arrive in
//! order or not at all. The checker is told which of them ran, and which replies arrived.

use std::{
    cell::RefCell,
    collections::VecDeque,
    io,
    pin::Pin,
    rc::Rc,
    task::{Context, Poll},
};

use fastrand::Rng;
use futures_util::FutureExt;
use tokio::{
    io::{AsyncRead, AsyncWriteExt, DuplexStream, ReadBuf},
    sync::oneshot,
};
use tower_weir::simulation::Dial;

use crate::{
    checker::{Checker, Command, InstanceId, Received},
    coverage::Path,
    model::Name,
    resp,
    server::{Bytes, Server},
    setup::Setup,
};

/// The limiter checks a connection before it uses it, once it has been idle for this long.
const IDLE: u64 = 6;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// Nothing passes and nobody can connect. Afterwards, the connections go on.
    Partition,
    /// The same, but afterwards the connections are reset.
    PartitionThenReset,
    /// Redis runs nothing. Afterwards it runs all that it has received, also from connections that have closed.
    Freeze,
    SlowReplies,
    Refuse,
    /// A proxy accepts connections and then closes them.
    AcceptThenClose,
    /// A connection breaks whenever a script is on its way to Redis.
    LoseRequests,
    /// A connection breaks whenever Redis has run a script.
    LoseReplies,
    /// The open connections go silent, and new ones work. Afterwards, the calls with receipts that they held still arrive.
    Straggle,
    Loading,
    /// A Cluster slot is being moved, so scripts with several keys are refused.
    TryAgain,
}

/// A connection that an instance has asked for.
struct Dialling {
    instance: InstanceId,
    socket: oneshot::Sender<io::Result<DuplexStream>>,
    due: Option<u64>,
}

struct Connection {
    instance: InstanceId,
    /// This is `None` once the instance has closed it.
    socket: Option<DuplexStream>,
    requests: VecDeque<Packet>,
    replies: VecDeque<Packet>,
    last_used: u64,
    must_close: bool,
    silent_until: u64,
}

struct Packet {
    commands: Vec<Command>,
    due: u64,
    /// These are set when Redis has run the commands.
    reply: Bytes,
    received: Vec<Received>,
}

#[derive(Clone, Copy, Default)]
struct Link {
    /// An operator's command has no machine.
    machine: Option<usize>,
    is_dead: bool,
}

pub struct Network {
    setup: Rc<Setup>,
    rng: Rng,
    /// For each machine, its fault and when that ends.
    faults: Vec<Option<(Fault, u64)>>,
    /// One for each instance.
    links: Vec<Link>,
    dialling: Rc<RefCell<Vec<Dialling>>>,
    connections: Vec<Connection>,
    buffer: Bytes,
}

impl Network {
    pub fn new(setup: Rc<Setup>, rng: Rng) -> Self {
        let faults = vec![None; setup.machines.len()];
        let dialling = Rc::default();
        Self {
            setup,
            rng,
            faults,
            links: Vec::new(),
            dialling,
            connections: Vec::new(),
            buffer: vec![0; 1 << 16],
        }
    }

    /// Opens connections to addresses such as `instance-3:6379`. It calls `wake` for each.
    pub fn dial(&self, wake: impl Fn() + 'static) -> Dial {
        let dialling = self.dialling.clone();
        Rc::new(move |address| {
            let instance = address.split(['-', ':']).nth(1).and_then(|id| id.parse().ok());
            let (socket, connected) = oneshot::channel();
            dialling.borrow_mut().push(Dialling {
                instance: instance.expect("an instance's address"),
                socket,
                due: None,
            });
            wake();
            connected.map(|result| result.unwrap_or(Err(io::ErrorKind::ConnectionRefused.into()))).boxed()
        })
    }

    /// Adds the link of the next instance.
    pub fn attach(&mut self, machine: Option<usize>) {
        self.links.push(Link { machine, is_dead: false });
    }

    /// Nothing passes between Redis and an instance whose process has ended.
    pub fn detach(&mut self, instance: InstanceId, checker: &mut Checker) {
        self.links[instance].is_dead = true;
        for connection in self.connections.extract_if(.., |connection| connection.instance == instance) {
            connection.close(checker);
        }
    }

    pub fn start_fault(&mut self, machine: usize, fault: Fault, until: u64) {
        self.end_fault(machine);
        self.faults[machine] = Some((fault, until));
        if matches!(fault, Fault::Refuse | Fault::AcceptThenClose) {
            self.close_connections(machine);
        }
        for connection in &mut self.connections {
            if fault == Fault::Straggle && self.links[connection.instance].machine == Some(machine) {
                connection.silent_until = until;
            }
        }
    }

    /// Takes in what the instances have written. The task is woken when they write more.
    pub fn read(&mut self, cx: &mut Context<'_>, checker: &mut Checker) -> Poll<()> {
        let mut progress = Poll::Pending;
        for index in 0..self.connections.len() {
            let bytes = self.connections[index].read(cx, &mut self.buffer);
            if !bytes.is_empty() {
                self.send(index, &bytes, checker);
                progress = Poll::Ready(());
            }
        }
        progress
    }

    /// Does one thing that is due, if there is any, and returns the instance that it concerns.
    pub fn advance(&mut self, server: &mut Server<'_>, checker: &mut Checker) -> Option<InstanceId> {
        let now = checker.now();
        for machine in 0..self.faults.len() {
            if self.faults[machine].is_some_and(|(_, until)| until <= now) {
                self.end_fault(machine);
            }
        }
        let is_due = |due: Option<u64>| due.is_some_and(|due| due <= now);
        for index in 0..self.connections.len() {
            let connection = &self.connections[index];
            let instance = connection.instance;
            if is_due(self.close_due(connection)) {
                self.connections.remove(index).close(checker);
            } else if is_due(self.reply_due(connection)) {
                self.deliver(index, checker);
            } else if is_due(self.request_due(connection)) {
                self.run(index, server, checker);
            } else {
                continue;
            }
            return Some(instance);
        }
        self.connect(checker)
    }

    /// When there is next something to do, unless an instance writes first.
    pub fn next_due(&self) -> Option<u64> {
        let of_connections = self.connections.iter().flat_map(|connection| {
            [self.close_due(connection), self.reply_due(connection), self.request_due(connection)]
        });
        let dialling = self.dialling.borrow();
        let of_dialling = dialling.iter().filter(|one| !self.is_partitioned(one.instance)).map(|one| one.due);
        let of_faults = self.faults.iter().map(|fault| fault.map(|(_, until)| until));
        of_connections.chain(of_dialling).chain(of_faults).flatten().min()
    }

    fn connect(&mut self, checker: &mut Checker) -> Option<InstanceId> {
        let now = checker.now();
        let dialling = self.dialling.clone();
        let mut dialling = dialling.borrow_mut();
        dialling.retain(|one| !one.socket.is_closed());
        for one in dialling.iter_mut().filter(|one| one.due.is_none()) {
            one.due = Some(now + 2 * self.latency(one.instance));
        }
        let is_due = |one: &Dialling| one.due <= Some(now) && !self.is_partitioned(one.instance);
        let index = dialling.iter().position(is_due)?;

        let Dialling { instance, socket, .. } = dialling.remove(index);
        let fault = self.fault(instance);
        if self.links[instance].is_dead {
            return Some(instance);
        }
        if fault == Some(Fault::Refuse) {
            checker.reach(Path::RefusedConnection);
            return Some(instance);
        }
        let must_close = fault == Some(Fault::AcceptThenClose);
        if must_close {
            checker.reach(Path::AcceptThenClose);
        }
        let (theirs, ours) = tokio::io::duplex(1 << 24);
        let _ = socket.send(Ok(theirs));
        self.connections.push(Connection {
            instance,
            socket: Some(ours),
            requests: VecDeque::new(),
            replies: VecDeque::new(),
            last_used: now,
            must_close,
            silent_until: 0,
        });
        Some(instance)
    }

    fn send(&mut self, index: usize, bytes: &[u8], checker: &mut Checker) {
        let instance = self.connections[index].instance;
        let commands =
            Vec::from_iter(resp::commands(bytes).into_iter().map(|words| checker.sent(instance, words)));
        let packet = Packet {
            commands,
            due: checker.now() + self.latency(instance),
            reply: Bytes::new(),
            received: Vec::new(),
        };
        let connection = &mut self.connections[index];
        connection.last_used = checker.now();
        connection.requests.push_back(packet);
    }

    fn run(&mut self, index: usize, server: &mut Server<'_>, checker: &mut Checker) {
        let instance = self.connections[index].instance;
        let fault = self.fault(instance);
        let latency = self.latency(instance);
        let connection = &mut self.connections[index];
        let Some(mut packet) = connection.requests.pop_front() else { return };
        let has_script = packet.commands.iter().any(|command| !command.requests.is_empty());
        if has_script && fault == Some(Fault::LoseRequests) {
            connection.requests.push_front(packet);
            return self.connections.remove(index).close(checker);
        }
        if connection.socket.is_none()
            && connection.silent_until > 0
            && !packet.commands.iter().all(Command::has_receipt)
        {
            packet.commands.iter().for_each(|command| checker.lost(instance, command, Path::LostRequest));
            return;
        }
        if connection.socket.is_none() {
            checker.reach(Path::LateRequest);
        }
        checker.expired(server.expire(checker.now()));
        for command in &packet.commands {
            let reply = match fault {
                Some(Fault::Loading) => Err("LOADING Redis is loading the dataset in memory".to_owned()),
                Some(Fault::TryAgain) if command.key_count() > 1 => {
                    Err("TRYAGAIN Multiple keys request during rehashing of slot".to_owned())
                }
                _ => server.run(&command.words, checker.now()),
            };
            resp::write_reply(&reply, &mut packet.reply);
            packet.received.push(checker.ran(instance, command, &reply));
        }
        connection.must_close |= has_script && fault == Some(Fault::LoseReplies);
        packet.due = checker.now() + latency;
        connection.replies.push_back(packet);
    }

    fn deliver(&mut self, index: usize, checker: &mut Checker) {
        let connection = &mut self.connections[index];
        let Some(packet) = connection.replies.pop_front() else { return };
        let Some(socket) = &mut connection.socket else { return };
        socket
            .write_all(&packet.reply)
            .now_or_never()
            .expect("the buffer has room")
            .expect("the socket is open");
        connection.last_used = checker.now();
        for (command, received) in packet.commands.iter().zip(packet.received) {
            checker.delivered(connection.instance, command, received);
        }
    }

    fn request_due(&self, connection: &Connection) -> Option<u64> {
        let is_held = self.is_partitioned(connection.instance)
            || self.fault(connection.instance) == Some(Fault::Freeze);
        connection.requests.front().filter(|_| !is_held).map(|packet| packet.due.max(connection.silent_until))
    }

    fn reply_due(&self, connection: &Connection) -> Option<u64> {
        let is_held = self.is_partitioned(connection.instance)
            || self.fault(connection.instance) == Some(Fault::SlowReplies);
        connection
            .replies
            .front()
            .filter(|_| !is_held && connection.socket.is_some())
            .map(|packet| packet.due)
    }

    fn close_due(&self, connection: &Connection) -> Option<u64> {
        if connection.socket.is_none() {
            return (connection.requests.is_empty() || self.is_partitioned(connection.instance)).then_some(0);
        }
        if !connection.must_close {
            return None;
        }
        // A call that the limiter writes to a closed connection is in doubt, and the network never sees it. A call that is in
        // flight makes it notice the close at once.
        let has_long_window = [Name::Hour, Name::Slow, Name::Plan, Name::Leased]
            .iter()
            .any(|name| self.setup.limits.contains_key(name));
        let is_idle = connection.requests.is_empty() && connection.replies.is_empty();
        Some(if has_long_window && is_idle { connection.last_used + IDLE } else { 0 })
    }

    fn end_fault(&mut self, machine: usize) {
        if let Some((Fault::PartitionThenReset, _)) = self.faults[machine].take() {
            self.close_connections(machine);
        }
    }

    fn close_connections(&mut self, machine: usize) {
        for connection in &mut self.connections {
            connection.must_close |= self.links[connection.instance].machine == Some(machine);
        }
    }

    fn fault(&self, instance: InstanceId) -> Option<Fault> {
        Some(self.faults[self.links[instance].machine?]?.0)
    }

    fn is_partitioned(&self, instance: InstanceId) -> bool {
        matches!(self.fault(instance), Some(Fault::Partition | Fault::PartitionThenReset))
    }

    fn latency(&mut self, instance: InstanceId) -> u64 {
        let machine = self.links[instance].machine;
        self.rng.u64(..=machine.map_or(1, |machine| self.setup.machines[machine].max_latency))
    }
}

impl Connection {
    fn read(&mut self, cx: &mut Context<'_>, buffer: &mut [u8]) -> Bytes {
        let mut bytes = Bytes::new();
        while let Some(socket) = &mut self.socket {
            let mut buffer = ReadBuf::new(buffer);
            match Pin::new(socket).poll_read(cx, &mut buffer) {
                Poll::Pending => break,
                Poll::Ready(_) if buffer.filled().is_empty() => self.socket = None,
                Poll::Ready(_) => bytes.extend(buffer.filled()),
            }
        }
        bytes
    }

    fn close(self, checker: &mut Checker) {
        for (packets, path) in [(self.requests, Path::LostRequest), (self.replies, Path::LostReply)] {
            for command in packets.iter().flat_map(|packet| &packet.commands) {
                checker.lost(self.instance, command, path);
            }
        }
    }
}
