//! Readiness over a Unix socket.
//!
//! During a rollout two relays share a host's network, so an HTTP probe could reach the wrong one.
//! A socket in the pod's own folder cannot.

use std::path::Path;

use anyhow::Context;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{UnixListener, UnixStream};

const MAX_ANSWER: u64 = 4096;

/// Binds the socket, and returns the task that answers on it. Each connection is told why the process is not ready, or
/// nothing if it is.
pub(crate) fn answer_probes<Unready: Fn() -> Option<String>>(
    path: &Path,
    unready: Unready,
) -> anyhow::Result<impl Future<Output = ()> + use<Unready>> {
    // The folder outlives a container that was killed.
    std::fs::remove_file(path).ok();
    let listener = UnixListener::bind(path)
        .with_context(|| format!("cannot listen on {}; check --probe-socket", path.display()))?;
    Ok(async move {
        loop {
            match listener.accept().await {
                Ok((mut socket, _)) => {
                    let answer = unready().unwrap_or_default() + "\n";
                    socket.write_all(answer.as_bytes()).await.ok();
                }
                Err(_) => tokio::time::sleep(super::listener::ACCEPT_RETRY).await,
            }
        }
    })
}

/// Returns why the process behind `path` is not ready, if it is not.
pub(crate) async fn ask_readiness(path: &Path) -> anyhow::Result<Option<String>> {
    let socket = UnixStream::connect(path).await.with_context(|| format!("nothing listens on {}", path.display()))?;
    let mut answer = String::new();
    socket.take(MAX_ANSWER).read_to_string(&mut answer).await?;
    anyhow::ensure!(!answer.is_empty(), "the process ended without an answer");
    Ok(Some(answer.trim().to_owned()).filter(|reason| !reason.is_empty()))
}
