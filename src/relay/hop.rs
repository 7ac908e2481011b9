//! One captured connection to a gateway. TLS runs through untouched.

use std::net::SocketAddr;
use std::pin::pin;
use std::time::Duration;

use anyhow::{Context, anyhow};
use tokio::io::{self, AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::net::tcp::{ReadHalf, WriteHalf};
use tokio::time::{Instant, sleep, timeout};
use tracing::debug;

use crate::net::{self, bound_kernel_buffers, detect_dead_peer};
use crate::wire::proxy::{ProxyHeader, TRY_ANOTHER_GATEWAY};

const LINGER: Duration = Duration::from_secs(5);
/// The gateway's default for `limits.streamBuffer`.
const KERNEL_BUFFER: usize = 256 << 10;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);
/// How long gateways may pass a connection on, which is inside the API server's 10 s for a handshake.
const PASSING: Duration = Duration::from_millis(8500);
/// The pause after every gateway has passed a connection on.
const NEXT_ROUND: Duration = Duration::from_millis(400);
/// How far the list of gateways may be behind, when one has just stopped and the next has just become ready.
const LIST_LAG: Duration = Duration::from_secs(2);
/// Room for a PROXY header and a ClientHello.
const MAX_HELLO: usize = 32 << 10;
/// Whoever closes first keeps the connection's ports for a minute, in TIME_WAIT. Once half of this host's ports are
/// taken, each dial searches them all. The gateway closes when it reads the end of TLS, so it gets time to do that.
const GATEWAY_CLOSES_FIRST: Duration = Duration::from_millis(500);
/// As long as the gateway's default for a caller that stops reading.
const PEER_SILENCE: Duration = Duration::from_mins(10);

/// Connects to the first gateway that answers, and sends it `header`.
pub(super) async fn connect(gateways: &[SocketAddr], header: &[u8]) -> anyhow::Result<TcpStream> {
    let mut failure = anyhow!("no gateway is known for it; `edgegate doctor` says why");
    let began = Instant::now();
    for address in gateways.iter().take_while(|_| began.elapsed() + CONNECT_TIMEOUT < PASSING) {
        let attempt = async {
            let mut gateway = timeout(CONNECT_TIMEOUT, TcpStream::connect(address)).await??;
            gateway.set_nodelay(true)?;
            tune(&gateway);
            gateway.write_all(header).await.map(|()| gateway)
        };
        match attempt.await.with_context(|| format!("cannot reach the gateway at {address}")) {
            Ok(gateway) => return Ok(gateway),
            Err(error) => failure = error,
        }
    }
    Err(failure)
}

async fn connect_to_any(gateways: impl Fn() -> Vec<SocketAddr>, header: &[u8]) -> anyhow::Result<TcpStream> {
    let began = Instant::now();
    loop {
        match connect(&gateways(), header).await {
            Err(_) if began.elapsed() < LIST_LAG => sleep(NEXT_ROUND).await,
            connected => return connected,
        }
    }
}

/// Offers the caller to each gateway in turn, round after round, until one takes it. So a node that has moved is found
/// before its Node is written. The caller's first bytes are kept until then, to be sent again.
pub(super) async fn find_taker(
    caller: &mut TcpStream,
    gateways: impl Fn() -> Vec<SocketAddr>,
    header: ProxyHeader,
) -> anyhow::Result<TcpStream> {
    let deadline = Instant::now() + PASSING;
    let mut sent = header.encode()?;
    let header_size = sent.len();
    let mut gateway = connect_to_any(&gateways, &sent).await?;
    let mut asked = Vec::new();
    let mut may_vanish = true;
    loop {
        asked.extend(gateway.peer_addr());
        match first_answer(caller, &mut gateway, &mut sent).await? {
            Answer::PassedOn => {}
            // A gateway that exits resets the connections that it has not accepted yet.
            Answer::Closed if std::mem::take(&mut may_vanish) => {}
            Answer::Taken | Answer::Closed => return Ok(gateway),
        }
        gateway = loop {
            // An answer that says what is wrong is better than a closed connection.
            if Instant::now() >= deadline {
                sent.splice(..header_size, ProxyHeader { is_last_try: true, ..header }.encode()?);
                return connect(&gateways(), &sent).await;
            }
            let Some(next) = gateways().into_iter().find(|gateway| !asked.contains(gateway)) else {
                asked.clear();
                sleep(NEXT_ROUND).await;
                continue;
            };
            match connect(&[next], &sent).await {
                Ok(socket) => break socket,
                Err(_) => asked.push(next),
            }
        };
    }
}

enum Answer {
    /// The gateway has begun to answer, or the caller's bytes can no longer be sent again.
    Taken,
    PassedOn,
    Closed,
}

async fn first_answer(caller: &mut TcpStream, gateway: &mut TcpStream, sent: &mut Vec<u8>) -> io::Result<Answer> {
    let mut first = [0];
    while sent.len() < MAX_HELLO {
        let before = sent.len();
        sent.reserve(2048);
        tokio::select! {
            peeked = gateway.peek(&mut first) => return Ok(match peeked {
                Ok(1) if first == [TRY_ANOTHER_GATEWAY] => Answer::PassedOn,
                Ok(1) => Answer::Taken,
                _ => Answer::Closed,
            }),
            read = caller.read_buf(sent) => if read? == 0 {
                break;
            },
        }
        if gateway.write_all(sent.split_at(before).1).await.is_err() {
            return Ok(Answer::Closed);
        }
    }
    Ok(Answer::Taken)
}

pub(super) fn tune(socket: &TcpStream) {
    detect_dead_peer(socket, PEER_SILENCE);
    bound_kernel_buffers(socket, KERNEL_BUFFER);
}

pub(super) async fn copy(mut caller: TcpStream, mut gateway: TcpStream) {
    let (from_caller, to_caller) = caller.split();
    let (from_gateway, to_gateway) = gateway.split();
    let mut answers = pin!(copy_to_end(from_gateway, to_caller, Duration::ZERO));
    let mut requests = pin!(copy_to_end(from_caller, to_gateway, GATEWAY_CLOSES_FIRST));
    let copied = tokio::select! {
        // A caller that never closes would keep its place for ever.
        answered = &mut answers => answered.and(timeout(LINGER, requests).await.unwrap_or(Ok(()))),
        requested = &mut requests => requested.and(answers.await),
    };
    if let Err(error) = copied {
        debug!("a connection ended: {error}");
    }
}

async fn copy_to_end(mut from: ReadHalf<'_>, mut to: WriteHalf<'_>, close_after: Duration) -> io::Result<()> {
    let copied = net::copy(&mut from, &mut to).await;
    if !close_after.is_zero() {
        sleep(close_after).await;
    }
    to.shutdown().await.and(copied)
}

#[cfg(test)]
mod tests {
    use tokio::io::AsyncReadExt;
    use tokio::net::TcpListener;

    use super::*;

    async fn pair() -> (TcpStream, TcpStream) {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        (TcpStream::connect(listener.local_addr().unwrap()).await.unwrap(), listener.accept().await.unwrap().0)
    }

    #[tokio::test]
    async fn a_caller_outlives_a_list_that_names_only_a_gateway_that_has_stopped() {
        let stopped = TcpListener::bind("127.0.0.1:0").await.unwrap().local_addr().unwrap();
        let next = TcpListener::bind("127.0.0.2:0").await.unwrap();
        let list = std::cell::Cell::new(stopped);
        let gateways = || vec![list.replace(next.local_addr().unwrap())];
        let (_caller, mut near) = pair().await;
        let answering = async {
            let mut socket = next.accept().await?.0;
            socket.write_all(b"hello").await?;
            anyhow::Ok(socket)
        };
        let (taker, _open) =
            tokio::try_join!(find_taker(&mut near, gateways, ProxyHeader::default()), answering).unwrap();
        assert_eq!(taker.peer_addr().unwrap(), next.local_addr().unwrap());
    }

    #[tokio::test(start_paused = true)]
    async fn a_callers_close_is_passed_on_only_after_the_gateway_has_had_time_to_close_first() {
        let (mut caller, near) = pair().await;
        let (far, mut gateway) = pair().await;
        caller.write_all(b"goodbye").await.unwrap();
        drop(caller);
        tokio::spawn(copy(near, far));
        let began = tokio::time::Instant::now();
        let mut request = String::new();
        gateway.read_to_string(&mut request).await.unwrap();
        assert_eq!(request, "goodbye");
        assert!(began.elapsed() >= GATEWAY_CLOSES_FIRST);
    }

    #[tokio::test(start_paused = true)]
    async fn a_caller_that_never_closes_gets_the_whole_answer_and_loses_its_place() {
        let (mut caller, near) = pair().await;
        let (far, mut gateway) = pair().await;
        gateway.write_all(b"answer").await.unwrap();
        drop(gateway);
        copy(near, far).await;
        let mut answer = String::new();
        caller.read_to_string(&mut answer).await.unwrap();
        assert_eq!(answer, "answer");
    }
}
