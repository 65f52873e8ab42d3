use std::{convert::Infallible, io, net::SocketAddr, time::Duration};

use http::{Request, Response};
use hyper::{
    body::{Body, Incoming},
    service::Service,
};
use socket2::{SockRef, TcpKeepalive};
use tokio::{
    net::{TcpListener, TcpSocket},
    runtime::Handle,
    time::sleep,
};
use tower_weir::BoxError;

use super::connection;
use crate::{capacity::Capacity, lifetime::Lifetime, server::workers::Workers};

const BACKLOG: u32 = 4096;

pub(crate) struct Listener {
    socket: TcpListener,
    pub(crate) address: SocketAddr,
    /// The runtimes that take connections in turn.
    workers: Vec<Handle>,
    capacity: Capacity,
}

impl Listener {
    pub(crate) fn bind(address: SocketAddr) -> Result<Self, String> {
        let bind = || {
            let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
            socket.set_reuseaddr(true)?;
            // Connections inherit this. It finds a client that has vanished in the middle of a quiet stream.
            SockRef::from(&socket).set_tcp_keepalive(
                &TcpKeepalive::new()
                    .with_time(Duration::from_secs(60))
                    .with_interval(Duration::from_secs(10)),
            )?;
            socket.bind(address)?;
            let socket = socket.listen(BACKLOG)?;
            Ok(Self {
                address: socket.local_addr()?,
                socket,
                workers: vec![Handle::current()],
                capacity: Capacity::of(BACKLOG as usize),
            })
        };
        bind().map_err(|error: io::Error| {
            format!("cannot listen on {address}: {error}; choose another address")
        })
    }

    pub(crate) fn spread_over(self, workers: &Workers, capacity: &Capacity) -> Self {
        Self { workers: workers.handles(), capacity: capacity.clone(), ..self }
    }

    /// Serves HTTP/1 and HTTP/2 in the background, with a service for each peer.
    pub(crate) fn serve<S, B>(
        self,
        lifetime: &Lifetime,
        service_for: impl Fn(SocketAddr) -> S + Send + 'static,
    ) where
        S: Service<Request<Incoming>, Response = Response<B>, Error = Infallible, Future: Send>
            + Send
            + 'static,
        B: Body<Data: Send, Error: Into<BoxError>> + Default + Send + 'static,
    {
        let Lifetime { tasks, stopping, cutting_off } = lifetime.clone();
        lifetime.tasks.spawn(async move {
            let mut after_the_stop = 0..BACKLOG;
            for worker in self.workers.iter().cycle() {
                let room = self.capacity.room().await;
                let accepted = match stopping.run_until_cancelled(self.accept()).await {
                    Some(accepted) => accepted,
                    // The clients in the kernel's queue believe that they are connected, and may have sent a request.
                    None => match after_the_stop.next().and_then(|_| self.accept_queued()) {
                        Some(accepted) => Ok(accepted),
                        None => return,
                    },
                };
                match accepted {
                    Ok((stream, peer)) => {
                        let serving = connection::serve(stream, room, service_for(peer), stopping.child_token(), cutting_off.clone(), self.capacity.clone());
                        tasks.spawn_on(serving, worker);
                    }
                    Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => {}
                    Err(error) => {
                        tracing::warn!(%error, "cannot accept a connection; is the limit on open files too low?");
                        sleep(Duration::from_millis(250)).await;
                    }
                }
            }
        });
    }

    async fn accept(&self) -> io::Result<(std::net::TcpStream, SocketAddr)> {
        let (stream, peer) = self.socket.accept().await?;
        Ok((stream.into_std()?, peer))
    }

    /// Asks the kernel itself, as the runtime may not have seen the queue fill.
    fn accept_queued(&self) -> Option<(std::net::TcpStream, SocketAddr)> {
        let (stream, peer) = SockRef::from(&self.socket).accept().ok()?;
        stream.set_nonblocking(true).ok()?;
        Some((stream.into(), peer.as_socket()?))
    }
}
