//! Tools for the scripts in `benches/lab`, which bring their own servers. Each prints one figure.

use std::iter::successors;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, bail, ensure};
use bytes::BytesMut;
use edgegate::internals::tunnel::{Kind, Message};
use edgegate::internals::websocket::{Decoder, Frame, Side, accept_key};
use edgegate::internals::{
    Caller, Dial, Dialler, EdgePath, EdgeRequest, Exec, HTTP_1, Identity, Protocol, Received, TestCa, certified_key,
    server_config,
};
use futures::{StreamExt, TryStreamExt, stream};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpListener;
use tokio::time::{sleep, sleep_until, timeout};

use crate::fleet::{echo, name};
use crate::scrape::Scrape;

#[derive(clap::Subcommand)]
pub(crate) enum Tool {
    /// For the lab: keystroke round trips to `cat` in the pod `web`, in microseconds
    Keystrokes(Target),
    /// For the lab: the times to connect and shake hands, in microseconds
    Connects(Target),
    /// For the lab: hold idle tunnels for some minutes
    IdleTunnels { gateway: SocketAddr, identity: PathBuf, count: usize, minutes: u64 },
    /// For the lab: scrape many nodes every 15 s
    Scrape(Scrape),
    /// For the lab: pass connections on, with a round trip of some milliseconds
    Delay { listen: SocketAddr, target: SocketAddr, milliseconds: u64 },
    /// For the lab: take one edge's tunnel, discard the answer to a request, and print the milliseconds
    Sink { listen: SocketAddr, path: String, query: String },
}

#[derive(clap::Args)]
pub(crate) struct Target {
    address: SocketAddr,
    /// The lab's folder of certificates
    pki: PathBuf,
    count: usize,
}

impl Target {
    fn caller(&self) -> anyhow::Result<Caller> {
        let ca = Identity::read(&self.pki.join("server-ca"))?.certificate;
        Caller::new(self.address, &ca, Some(&Identity::read(&self.pki.join("kubelet-client"))?))
    }
}

impl Tool {
    pub(crate) async fn run(self) -> anyhow::Result<()> {
        match self {
            Self::Keystrokes(target) => {
                let connection = target.caller()?.connect(Dial::Host(&target.address.ip().to_string())).await?;
                let mut shell = connection.exec(Protocol::Spdy, "web", &["cat"]).await?;
                echo(&mut shell, 1).await?;
                let echoes = timeout(Duration::from_mins(1), type_into(shell, target.count)).await??;
                echoes.iter().for_each(|took| println!("{}", took.as_micros()));
            }
            Self::Connects(target) => {
                let caller = target.caller()?;
                for _ in 0..target.count {
                    let began = Instant::now();
                    caller.handshake(Dial::Host("edge-a")).await?;
                    println!("{}", began.elapsed().as_micros());
                }
            }
            Self::IdleTunnels { gateway, identity, count, minutes } => {
                let identity = Identity::read(&identity)?;
                let connect = async |index| {
                    let edge = Dialler::new(gateway, &name(index), &identity)?.start(crate::support::kubelet::serve);
                    edge.connected().await.map(|()| edge)
                };
                let _edges: Vec<_> = stream::iter(0..count).map(connect).buffer_unordered(20).try_collect().await?;
                println!("connected");
                sleep(Duration::from_mins(minutes)).await;
            }
            Self::Scrape(scrape) => scrape.run().await?,
            Self::Delay { listen, target, milliseconds } => {
                crate::delay::serve(listen, target, Duration::from_millis(milliseconds)).await?;
            }
            Self::Sink { listen, path, query } => println!("{}", sink(listen, path, query).await?.as_millis()),
        }
        Ok(())
    }
}

/// As a typist does, it waits for no echo. Each key is timed from when it was due.
async fn type_into(Exec { mut input, mut output }: Exec, keys: usize) -> anyhow::Result<Vec<Duration>> {
    let schedule = successors(Some(Instant::now()), |due| Some(*due + Duration::from_millis(50)));
    let due: Vec<_> = schedule.take(keys).collect();
    let typing = async {
        for due in &due {
            sleep_until((*due).into()).await;
            input.write(b"k").await?;
        }
        anyhow::Ok(())
    };
    let reading = async {
        let mut echoes = Vec::new();
        while echoes.len() < keys {
            match output.next().await? {
                Received::Stdout(bytes) => {
                    echoes.extend(due[echoes.len()..][..bytes.len()].iter().map(Instant::elapsed))
                }
                Received::Pong => {}
                Received::Ended(exit) => bail!("ended early: {exit:?}"),
            }
        }
        Ok(echoes)
    };
    Ok(tokio::try_join!(typing, reading)?.1)
}

/// The least that any cloud end could do, and so the ceiling that the edge's own CPU sets.
async fn sink(listen: SocketAddr, path: String, query: String) -> anyhow::Result<Duration> {
    let (chain, key) = TestCa::new("sink")?.server("sink", &[])?.parse()?;
    let acceptor = tokio_rustls::TlsAcceptor::from(server_config(certified_key(chain, key)?.into(), &[HTTP_1])?);
    let socket = TcpListener::bind(listen).await?.accept().await?.0;
    let mut tls = acceptor.accept(socket).await?;
    let mut head = Vec::new();
    while !head.ends_with(b"\r\n\r\n") {
        head.push(tls.read_u8().await?);
    }
    let key = std::str::from_utf8(&head)?
        .lines()
        .find_map(|line| line.strip_prefix("Sec-WebSocket-Key: "))
        .context("no key")?;
    let accepted = format!(
        "HTTP/1.1 101 Switching Protocols\r\nUpgrade: websocket\r\nConnection: Upgrade\r\nSec-WebSocket-Accept: {}\r\n\r\n",
        accept_key(key.as_bytes())
    );

    let headers: &[_] = match path.starts_with("/exec") {
        true => &[
            ("Connection", "Upgrade"),
            ("Upgrade", "websocket"),
            ("Sec-Websocket-Version", "13"),
            ("Sec-Websocket-Key", key),
        ],
        false => &[("Connection", "close")],
    };
    let headers = headers.iter().map(|(name, value)| ((*name).to_owned(), vec![(*value).to_owned()])).collect();
    let mut wire = BytesMut::from(accepted.as_str());
    Message {
        id: 1,
        kind: Kind::Open,
        payload: EdgeRequest {
            method: "GET",
            address: ([127, 0, 0, 1], 10350).into(),
            path: EdgePath::Plain(path),
            query,
            headers,
        }
        .payload(1),
    }
    .encode(&mut wire, Side::Server);
    tls.write_all(&wire).await?;

    // Read on a timer and off the poller: being woken per message would take CPU from the edge.
    let (socket, mut session) = tls.into_inner();
    let began = Instant::now();
    let mut socket = socket.into_std()?;
    let mut decoder = Decoder::new(Side::Client, 1 << 20);
    let mut input = BytesMut::new();
    let mut bytes = 0;
    let mut plain = vec![0; 64 << 10];
    while began.elapsed() < Duration::from_mins(1) {
        match std::io::Read::read(&mut rustls::Stream::new(&mut session, &mut socket), &mut plain) {
            Err(error) if error.kind() == std::io::ErrorKind::WouldBlock => sleep(Duration::from_millis(8)).await,
            read => input.extend_from_slice(&plain[..read?]),
        }
        while let Some(frame) = decoder.decode(&mut input)? {
            let Frame::Data(data) = frame else { continue };
            let message = Message::decode(data.freeze())?;
            bytes += message.payload.len();
            if message.kind == Kind::Remove {
                ensure!(bytes > 1 << 20, "the edge sent only {bytes} bytes");
                return Ok(began.elapsed());
            }
        }
    }
    bail!("the answer did not end")
}
