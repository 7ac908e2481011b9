//! The kubelet of a simulated edge, as the tests and benchmarks need it.
//!
//! Every pod logs `hello from NODE`, except `seq-N` (the numbers 1 to N), `missing` (404) and
//! `truncated` (an answer that stops halfway). When its log is asked for again, `restarting` has restarted, `deleted`
//! is gone, and `stepping` has one more line, with an earlier time.

pub(crate) mod commands;
pub(crate) mod ports;

use std::fmt::Write as _;
use std::io;
use std::time::{Duration, UNIX_EPOCH};

use edgegate::internals::{Request, runtime};
use flate2::Compression;
use flate2::write::GzEncoder;
use futures::future::BoxFuture;
use serde_json::json;
use tokio::io::{AsyncReadExt, AsyncWriteExt, BufWriter, DuplexStream};

pub(crate) fn serve(node: String, request: Request, socket: DuplexStream) -> BoxFuture<'static, anyhow::Result<()>> {
    Box::pin(answer(node, request, socket))
}

async fn answer(node: String, request: Request, mut socket: DuplexStream) -> anyhow::Result<()> {
    if !request.host.starts_with("127.0.0.1:") {
        return ports::serve_node_port(&node, &request, socket).await;
    }
    let (status, body) = match request.path.split('/').skip(1).collect::<Vec<_>>()[..] {
        [_, _, "missing", ..] => ("404 Not Found", "pod \"missing\" does not exist".into()),
        ["containerLogs", _, "deleted", _] if is_resumed(&request) => ("404 Not Found", "no such pod".into()),
        ["containerLogs", _, pod, _] => return Ok(logs(&node, pod, &request, socket).await?),
        ["portForward", _, "too-old", ..] => return Ok(()),
        ["portForward", _, pod, ..] => return ports::forward(&node, pod, &request, socket).await,
        [action @ ("exec" | "attach"), ..] => {
            // Attaching joins the main process, which is `cat`.
            let command: Vec<_> =
                if action == "attach" { vec!["cat"] } else { request.parameters("command").collect() };
            return runtime::exec(&request, socket, |stdin, stdout| commands::run(&node, &command, stdin, stdout))
                .await;
        }
        ["healthz", ..] => ("200 OK", "ok".into()),
        ["metrics", ..] => ("200 OK", metrics(&node)),
        ["stats", "summary"] => ("200 OK", json!({ "node": { "nodeName": node }, "pods": [] }).to_string()),
        ["pods"] | ["runningpods", ""] => {
            ("200 OK", json!({ "kind": "PodList", "apiVersion": "v1", "items": [] }).to_string())
        }
        _ => ("200 OK", format!("{} of {node}\n", request.path)),
    };
    let (encoding, body) =
        match request.header("Accept-Encoding").contains("gzip") && request.path.starts_with("/metrics") {
            true => ("Content-Encoding: gzip\r\n", gzip(body.as_bytes())?),
            false => ("", body.into_bytes()),
        };
    let head = format!(
        "HTTP/1.1 {status}\r\nContent-Type: text/plain; version=0.0.4\r\n{encoding}Content-Length: {}\r\n\r\n",
        body.len()
    );
    socket.write_all(&[head.as_bytes(), &body].concat()).await?;
    if request.header("Connection") != "close" {
        socket.read_u8().await?;
    }
    Ok(())
}

fn is_resumed(request: &Request) -> bool {
    ["sinceTime", "tailLines"].iter().any(|name| request.parameters(name).next().is_some())
}

async fn logs(node: &str, pod: &str, request: &Request, socket: DuplexStream) -> io::Result<()> {
    let mut socket = BufWriter::new(socket);
    let step = Duration::from_secs(if pod == "turned-back" && is_resumed(request) { 60 } else { 0 });
    let date = httpdate::fmt_http_date(std::time::SystemTime::now() - step);
    let head =
        format!("HTTP/1.1 200 OK\r\nDate: {date}\r\nContent-Type: text/plain\r\nTransfer-Encoding: chunked\r\n\r\n");
    socket.write_all(head.as_bytes()).await?;
    let count = pod.strip_prefix("seq-").and_then(|count| count.parse::<u64>().ok());
    let tail = request.parameters("tailLines").find_map(|lines| lines.parse().ok()).unwrap_or(u64::MAX);
    let mut bytes_left = request.parameters("limitBytes").find_map(|bytes| bytes.parse().ok()).unwrap_or(usize::MAX);
    let since = request.parameters("sinceTime").find_map(|time| humantime::parse_rfc3339(time).ok());
    for number in count.unwrap_or(1).saturating_sub(tail) + 1..=count.unwrap_or(1) {
        let mut line = if count.is_some() { format!("{number}\n") } else { format!("hello from {node}\n") };
        // Two lines share each time, and a container that has restarted has only later ones.
        let restart = if pod == "restarting" && is_resumed(request) { 60_000 } else { 0 };
        let time = UNIX_EPOCH + Duration::from_millis(1_800_000_000_000 + number / 2 * 100 + restart);
        if since.is_some_and(|since| time < since) {
            continue;
        }
        if request.flag("timestamps") {
            line = format!("{} {line}", humantime::format_rfc3339_nanos(time));
        }
        line.truncate(bytes_left);
        if line.is_empty() {
            break;
        }
        bytes_left -= line.len();
        socket.write_all(format!("{:x}\r\n{line}\r\n", line.len()).as_bytes()).await?;
    }
    if pod == "stepping" && is_resumed(request) && since.is_none() {
        let line = "2027-01-15T07:59:00.000000000Z earlier\n";
        socket.write_all(format!("{:x}\r\n{line}\r\n", line.len()).as_bytes()).await?;
    }
    socket.flush().await?;
    if request.flag("follow") && bytes_left > 0 {
        socket.read_u8().await?;
    }
    if pod != "truncated" {
        socket.write_all(b"0\r\n\r\n").await?;
    }
    socket.flush().await
}

fn metrics(node: &str) -> String {
    (0..500).fold(String::new(), |mut text, series| {
        writeln!(text, "container_cpu_usage_seconds_total{{node=\"{node}\",id=\"{series}\"}} 1").ok();
        text
    })
}

fn gzip(plain: &[u8]) -> io::Result<Vec<u8>> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    io::Write::write_all(&mut encoder, plain)?;
    encoder.finish()
}
