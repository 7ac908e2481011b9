//! An edge's link, which a test can break.

use std::net::SocketAddr;
use std::sync::Arc;

use tokio::io::{AsyncReadExt, copy};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio_util::task::AbortOnDropHandle;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Line {
    Up,
    /// Connections are closed, and new ones too.
    Down,
    /// The edge's end is closed, and the gateway's end hears nothing of that.
    Silent,
    /// Each new connection ends after this many bytes from the edge.
    BreaksAfter(u64),
}

pub(crate) struct Cable {
    pub address: SocketAddr,
    line: Arc<watch::Sender<Line>>,
    _carrying: AbortOnDropHandle<()>,
}

impl Cable {
    pub(crate) async fn to(gateway: SocketAddr) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap();
        let line = Arc::new(watch::Sender::new(Line::Up));
        let state = line.clone();
        let carrying = tokio::spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok((edge, _)) = listener.accept().await {
                connections.spawn(carry(edge, gateway, state.subscribe()));
            }
        });
        Self { address, line, _carrying: AbortOnDropHandle::new(carrying) }
    }

    pub(crate) fn set(&self, line: Line) {
        self.line.send_replace(line);
    }
}

async fn carry(mut edge: TcpStream, gateway: SocketAddr, mut line: watch::Receiver<Line>) -> std::io::Result<()> {
    let most = match *line.borrow() {
        Line::Up => u64::MAX,
        Line::BreaksAfter(bytes) => bytes,
        Line::Down | Line::Silent => return Ok(()),
    };
    let mut gateway = TcpStream::connect(gateway).await?;
    let (from_edge, mut to_edge) = edge.split();
    let (mut from_gateway, mut to_gateway) = gateway.split();
    let mut from_edge = from_edge.take(most);
    tokio::select! {
        _ = copy(&mut from_edge, &mut to_gateway) => {}
        _ = copy(&mut from_gateway, &mut to_edge) => {}
        _ = line.wait_for(|line| matches!(line, Line::Down | Line::Silent)) => {}
    }
    drop(edge);
    if *line.borrow() == Line::Silent {
        copy(&mut gateway, &mut tokio::io::sink()).await?;
    }
    Ok(())
}
