//! What listens on a simulated edge's other ports, and in its pods.

use std::collections::HashSet;
use std::time::Duration;

use edgegate::internals::runtime::{self, Incoming};
use edgegate::internals::{FIN, Request, data_frame};
use tokio::io::{AsyncWriteExt, DuplexStream};
use tokio::time::sleep;

/// 9100 answers at once, 9101 after four seconds, and 9102 does not speak HTTP.
pub(crate) const OPEN: [u16; 3] = [9100, 9101, 9102];

pub(super) async fn serve_node_port(node: &str, request: &Request, mut socket: DuplexStream) -> anyhow::Result<()> {
    if request.host.ends_with(":9101") {
        sleep(Duration::from_secs(4)).await;
    }
    let head = if request.host.ends_with(":9102") { "SSH-2.0" } else { "HTTP/1.1 200 OK\r\nSet-Cookie: a=b" };
    Ok(socket.write_all(format!("{head}\r\n\r\nnode_exporter_build_info{{node=\"{node}\"}} 1\n").as_bytes()).await?)
}

/// A pod answers any request with `page from NODE`, except `echo`, `closed`, and `late`, which answers with a line
/// a second. As with containerd, a half-close ends the connection.
pub(super) async fn forward(node: &str, pod: &str, request: &Request, socket: DuplexStream) -> anyhow::Result<()> {
    let (mut input, output) = runtime::upgrade(request, socket, "portforward.k8s.io").await?;
    if pod == "flooding" {
        output.write(&data_frame(3, 0, &[0; 4096]).repeat(256)).await?;
    }
    let page = format!("HTTP/1.0 200 OK\r\n\r\npage from {node}\n");
    let mut served = HashSet::new();
    // As containerd does, it ends the data stream before it says why. The gateway's own connections have stream 3 for
    // data and stream 1 for errors. kubectl interleaves its streams, and ends each error stream by itself.
    let end = async |stream: u32, error: &str| {
        output.write(&data_frame(stream, FIN, &[])).await?;
        if stream == 3 {
            sleep(Duration::from_millis(20)).await;
            output.write(&data_frame(1, FIN, error.as_bytes())).await?;
        }
        anyhow::Ok(())
    };
    loop {
        match input.next_spdy(&output).await? {
            Incoming::Opened(3) if pod == "closed" => {
                end(3, "dial tcp4 127.0.0.1:8080: connect: connection refused").await?
            }
            Incoming::Data { stream, body, fin } if pod == "echo" => {
                output.write(&data_frame(stream, 0, &body)).await?;
                if fin {
                    end(stream, "").await?;
                }
            }
            Incoming::Data { stream, fin: false, .. } if pod == "paused" => {
                output.write(&data_frame(stream, 0, b"half")).await?
            }
            Incoming::Data { stream: 3, .. } if pod == "paused" => {
                sleep(Duration::from_secs(1)).await;
                end(3, "").await?;
            }
            Incoming::Data { stream, .. } if pod == "late" => {
                for line in ["1\n", "2\n", "3\n"] {
                    tokio::select! {
                        _ = input.next_spdy(&output) => break,
                        () = sleep(Duration::from_secs(1)) => output.write(&data_frame(stream, 0, line.as_bytes())).await?,
                    }
                }
                end(stream, "").await?;
            }
            Incoming::Data { stream, body, .. } if !body.is_empty() && served.insert(stream) => {
                output.write(&data_frame(stream, 0, page.as_bytes())).await?;
                end(stream, "").await?;
            }
            Incoming::Data { stream, fin: true, .. } if !served.remove(&stream) => end(stream, "").await?,
            _ => {}
        }
    }
}
