//! What real edgecore sent, played back byte for byte. Nothing here uses the gateway's codecs, so
//! they cannot be wrong together with the test. The cluster suite `record` makes the recordings.

use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::json;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::timeout;

use crate::fixture::{A, setup};
use crate::support::kubelet::commands::sequence;
use crate::support::{Gateway, json_lines};

/// The gateway's pings depend on timing, so each gets an answer that edgecore once gave.
const PING: &[u8] = b"\x89\0";
const PONG: &[u8] = b"\x8a\x80\x24\x3d\xe9\x94";

/// What the caller of each recorded request must receive, in this order.
fn expected(request: &[u8]) -> Vec<String> {
    match request {
        b"logs" => vec!["200 OK".into(), format!("\r\n\r\n{}", sequence(1..=300))],
        b"missing" => vec!["404 Not Found".into(), "pod \"missing\" does not exist".into()],
        b"websocket" => vec!["101 Switching".into(), sequence(1..=200), r#""status":"Success""#.into()],
        b"spdy" => vec!["101 Switching".into(), "42\n".into(), r#""reason":"ExitCode","message":"3""#.into()],
        b"follow" => vec!["200 OK".into(), "\r\n\r\n300\n".into()],
        _ => panic!("the recording has an unknown request"),
    }
}

async fn replay(recording: &str) {
    let gateway = Gateway::start(setup(&json!({ "limits": { "tunnelSilence": "1h" } }))).await;
    let mut tunnel = gateway.setup.dialler(gateway.tunnel, "edge-a").unwrap().handshake().await.unwrap();
    let mut caller = None;
    for (sender, encoded) in serde_json::from_str::<Vec<(String, String)>>(recording).unwrap() {
        let bytes = BASE64_STANDARD.decode(encoded).unwrap();
        match sender.as_str() {
            "edge" => tunnel.write_all(&bytes).await.unwrap(),
            // The gateway may only send what the real edge was seen to understand.
            "gateway" if bytes == PING => {}
            "gateway" => {
                let mut sent = vec![0; bytes.len()];
                while tunnel.read_exact(&mut sent[..2]).await.is_ok() && sent.starts_with(PING) {
                    tunnel.write_all(PONG).await.unwrap();
                }
                tunnel.read_exact(&mut sent[2..]).await.unwrap();
                assert_eq!(sent.escape_ascii().to_string(), bytes.escape_ascii().to_string());
            }
            "connect" => caller = Some(gateway.caller().handshake(A).await.unwrap()),
            "caller" => caller.as_mut().unwrap().write_all(&bytes).await.unwrap(),
            _ => {
                let mut caller = caller.take().unwrap();
                let mut received = Vec::new();
                for part in expected(&bytes) {
                    while !received.ends_with(part.as_bytes()) {
                        let byte = caller.read_u8().await;
                        received.push(byte.unwrap_or_else(|_| panic!("no {part:?} in {}", received.escape_ascii())));
                    }
                }
            }
        }
    }
    gateway.audited(&["cancelled"]).await;
    let lines = json_lines(&gateway.read("audit.log"));
    let endings: Vec<_> = lines.iter().filter_map(|line| line["ending"].as_str()).filter(|it| *it != "open").collect();
    assert_eq!(endings, ["complete", "complete", "complete", "complete", "cancelled"]);
}

#[tokio::test]
async fn edgecore_1_11_is_understood() {
    timeout(Duration::from_mins(1), replay(include_str!("../recordings/edgecore-1.11.3.json"))).await.unwrap();
}

#[tokio::test]
async fn edgecore_1_23_is_understood() {
    timeout(Duration::from_mins(1), replay(include_str!("../recordings/edgecore-1.23.1.json"))).await.unwrap();
}
