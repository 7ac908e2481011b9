//! A TCP proxy that gives a link a long round trip, for kernels without netem.

use std::net::SocketAddr;
use std::time::Duration;

use bytes::BytesMut;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::tcp::{OwnedReadHalf, OwnedWriteHalf};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep_until};

const READS_IN_FLIGHT: usize = 1024;

pub(crate) async fn serve(listen: SocketAddr, target: SocketAddr, round_trip: Duration) -> anyhow::Result<()> {
    let listener = TcpListener::bind(listen).await?;
    loop {
        let near = listener.accept().await?.0;
        let Ok(far) = TcpStream::connect(target).await else { continue };
        near.set_nodelay(true).and(far.set_nodelay(true))?;
        let near = near.into_split();
        let far = far.into_split();
        tokio::spawn(copy_late(near.0, far.1, round_trip / 2));
        tokio::spawn(copy_late(far.0, near.1, round_trip / 2));
    }
}

async fn copy_late(mut from: OwnedReadHalf, mut to: OwnedWriteHalf, delay: Duration) -> anyhow::Result<()> {
    let (queue, mut queued) = mpsc::channel(READS_IN_FLIGHT);
    tokio::spawn(async move {
        let mut bytes = BytesMut::with_capacity(64 << 10);
        while from.read_buf(&mut bytes).await? > 0 {
            queue.send((Instant::now() + delay, bytes.split())).await?;
            bytes.reserve(16 << 10);
        }
        anyhow::Ok(())
    });
    while let Some((due, bytes)) = queued.recv().await {
        sleep_until(due).await;
        to.write_all(&bytes).await?;
    }
    Ok(())
}
