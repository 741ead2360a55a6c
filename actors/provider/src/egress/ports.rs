//! Ports of a container's loopback on which the provider listens in place of the proxy, so that
//! their bytes pass through one process and not two.
//!
//! The sockets come from the runtime, and never from the proxy. A process that shared one could
//! make it block, and so stop the provider's thread.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::OwnedFd;
use std::rc::Rc;

use bytes::Bytes;
use futures_util::future::join_all;
use purser_wire::Responder;
use purser_wire::payload::egress::{DATABASE_PORT, REDIRECT_PORT};
use purser_wire::ports::{accept, listen, original_destination};
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::task::JoinSet;

use super::{Egress, Far};

impl Egress {
    /// Serves `port` for as long as the container runs. If it cannot, the channel is finished with
    /// no answer, and the proxy listens itself.
    pub(super) async fn listen(self: Rc<Self>, port: u16, responder: Responder) -> Option<()> {
        let bind = |socket: Option<OwnedFd>, ip: IpAddr| {
            listen(TcpSocket::from_std_stream(socket?.into()), SocketAddr::new(ip, port)).ok()
        };
        match port {
            DATABASE_PORT => {
                let socket = self.sockets.borrow_mut().database.take();
                let listener = bind(socket, Ipv4Addr::LOCALHOST.into())?;
                responder.send(Bytes::new());
                self.database.serve(listener, responder, &self.meter).await;
            }
            REDIRECT_PORT => {
                let [v4, v6] = std::mem::take(&mut self.sockets.borrow_mut().redirected);
                let v4 = bind(v4, Ipv4Addr::LOCALHOST.into())?;
                let listeners = [v4].into_iter().chain(bind(v6, Ipv6Addr::LOCALHOST.into()));
                responder.answer(Bytes::new());
                join_all(listeners.map(|listener| self.clone().accept_all(listener))).await;
            }
            _ => {}
        }
        Some(())
    }

    async fn accept_all(self: Rc<Self>, listener: TcpListener) {
        let mut connections = JoinSet::new();
        loop {
            let program = accept(&listener).await;
            while connections.try_join_next().is_some() {}
            connections.spawn_local(self.clone().carry_socket(program));
        }
    }

    async fn carry_socket(self: Rc<Self>, mut program: TcpStream) {
        let connect = async { self.connect(original_destination(&program)?).await };
        let Some((far, _permit)) = connect.await else {
            // The program's `connect` has already succeeded, so the refusal is a TCP reset.
            program.set_zero_linger().ok();
            return;
        };
        match far {
            Far::Host(host) => self.splicer.relay(program, host).await,
            Far::Broker(daemon) => {
                let (reader, writer) = program.split();
                daemon.pump_through(reader, writer, &self.meter).await;
            }
            Far::HttpProxy(destination) => destination.forward_http(program).await,
        }
    }
}
