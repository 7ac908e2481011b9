//! Handshake storms: plain rustls with one certificate, the gateway's cache, and minting.

use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::time::{Duration, Instant};

use edgegate::internals::{Caller, Dial, Identity, provider};
use futures::{StreamExt, TryStreamExt, stream};
use rustls::server::{NoServerSessionStorage, WebPkiClientVerifier};
use rustls::{RootCertStore, ServerConfig};
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpListener;

use crate::fleet::{name, setup};
use crate::measure::{Process, progress, round};
use crate::support::Gateway;

const ROUNDS: usize = 9;
const PER_ROUND: usize = 1000;
const CONCURRENCY: usize = 16;

/// The three take turns, so that a change in the machine's speed touches them alike.
pub(crate) async fn run() -> anyhow::Result<Value> {
    let gateway = Gateway::start(setup(ROUNDS * PER_ROUND + 1)?).await;
    gateway.setup.write_identity("fixed", &gateway.setup.server_ca.server("fixed", &[&name(0), "10.0.0.1"])?)?;
    let mut plain = Command::new(std::env::current_exe()?)
        .arg("plain-rustls")
        .arg(gateway.setup.path(""))
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()?;
    let address = BufReader::new(plain.stdout.take().unwrap()).lines().next().unwrap()?.parse()?;
    let to_plain = gateway.setup.caller(address, Some(&gateway.setup.api_server))?;
    let to_gateway = gateway.caller();

    let mut rounds = [const { Vec::new() }; 3];
    for round in progress("Handshake storms", ROUNDS).wrap_iter(0..ROUNDS) {
        rounds[0].push(storm(&to_plain, Process(plain.id()), |_| 0).await?);
        rounds[1].push(storm(&to_gateway, Process(gateway.pid()), |_| 0).await?);
        rounds[2].push(storm(&to_gateway, Process(gateway.pid()), |index| 1 + round * PER_ROUND + index).await?);
    }
    plain.kill()?;
    plain.wait()?;
    let [plain, cached, minting] = rounds.map(|mut rounds| {
        rounds.sort_unstable();
        rounds[ROUNDS / 2]
    });
    let report = |(wall, cpu): (Duration, Duration)| json!({ "perSecond": (PER_ROUND as f64 / wall.as_secs_f64()).round(), "serverCpuMicros": cpu.as_micros() / PER_ROUND as u128 });
    Ok(json!({
        "plainRustls": report(plain),
        "cached": report(cached),
        "minting": report(minting),
        "cachedRateOverPlain": round(plain.0.div_duration_f64(cached.0)),
        "mintingTimeOverCached": round(minting.0.div_duration_f64(cached.0)),
    }))
}

/// Its wall time and the server's CPU time.
async fn storm(
    caller: &Caller,
    server: Process,
    node: impl Fn(usize) -> usize,
) -> anyhow::Result<(Duration, Duration)> {
    let began = Instant::now();
    let before = server.cpu();
    let shake = |index| {
        let caller = caller.clone();
        let host = name(node(index));
        tokio::spawn(async move {
            let mut tls = caller.handshake(Dial::Host(&host)).await?;
            // The server's close shows that it has verified our certificate too.
            tls.shutdown().await?;
            anyhow::Ok(tls.read_to_end(&mut Vec::new()).await?)
        })
    };
    stream::iter(0..PER_ROUND)
        .map(shake)
        .buffer_unordered(CONCURRENCY)
        .map(|joined| joined?.map(drop))
        .try_collect::<()>()
        .await?;
    Ok((began.elapsed(), server.cpu().saturating_sub(before)))
}

/// Ends when its standard input does.
pub(crate) async fn serve_plain(folder: &Path) -> anyhow::Result<()> {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(Identity::read(&folder.join("client-ca"))?.parse()?.0);
    let (chain, key) = Identity::read(&folder.join("fixed"))?.parse()?;
    let mut config = ServerConfig::builder_with_provider(provider().clone())
        .with_safe_default_protocol_versions()?
        .with_client_cert_verifier(
            WebPkiClientVerifier::builder_with_provider(roots.into(), provider().clone()).build()?,
        )
        .with_single_cert(chain, key)?;
    config.session_storage = Arc::new(NoServerSessionStorage {});
    config.send_tls13_tickets = 0;
    let acceptor = tokio_rustls::TlsAcceptor::from(Arc::new(config));
    let listener = TcpListener::bind("127.0.0.1:0").await?;
    println!("{}", listener.local_addr()?);
    tokio::spawn(async move {
        while let Ok((socket, _)) = listener.accept().await {
            socket.set_nodelay(true).ok();
            let accepting = acceptor.accept(socket);
            tokio::spawn(async move {
                let mut tls = accepting.await?;
                tls.read_to_end(&mut Vec::new()).await?;
                tls.shutdown().await
            });
        }
    });
    tokio::task::spawn_blocking(|| std::io::stdin().lines().count()).await?;
    Ok(())
}
