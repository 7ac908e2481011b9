//! The little that the demo's edges answer: a log line, `hostname`, and a summary.

use futures::future::BoxFuture;
use serde_json::json;
use tokio::io::{AsyncWriteExt, DuplexStream};

use super::{Request, runtime};

/// Answers one request as the demo's kubelet.
pub(crate) fn demo_kubelet(
    node: String,
    request: Request,
    mut socket: DuplexStream,
) -> BoxFuture<'static, anyhow::Result<()>> {
    Box::pin(async move {
        let body = match request.path.split('/').nth(1) {
            Some("exec") => {
                let hostname = |_, stdout: tokio::sync::mpsc::Sender<_>| async move {
                    stdout.send(format!("{node}\n").into()).await?;
                    Ok(0)
                };
                return runtime::exec(&request, socket, hostname).await;
            }
            Some("containerLogs") => format!("hello from {node}\n"),
            Some("stats") => json!({ "node": { "nodeName": node }, "pods": [] }).to_string(),
            Some("healthz") => "ok".into(),
            _ => format!("{} of {node}\n", request.path),
        };
        let answer =
            format!("HTTP/1.1 200 OK\r\nContent-Type: text/plain\r\nContent-Length: {}\r\n\r\n{body}", body.len());
        Ok(socket.write_all(answer.as_bytes()).await?)
    })
}
