//! The HTTP request with which an edge opens its tunnel.

use anyhow::{bail, ensure};
use tokio::io::{AsyncRead, AsyncReadExt};

use crate::wire::opening::Intermediary;
use crate::wire::tunnel::{CONNECT_PATH, NAME_HEADER};
use crate::wire::{NodeName, websocket};

const MAX_HEAD: usize = 8 << 10;

pub(super) struct Greeting {
    pub node: NodeName,
    pub accept_key: String,
    pub intermediary: Option<Intermediary>,
}

pub(super) fn starts_like_a_greeting(first: &[u8]) -> bool {
    first.strip_prefix(b"GET ").is_some_and(|path| CONNECT_PATH.as_bytes().starts_with(path))
}

pub(super) async fn read_greeting(tls: &mut (impl AsyncRead + Unpin)) -> anyhow::Result<Greeting> {
    let mut head = Vec::with_capacity(512);
    loop {
        ensure!(head.len() < MAX_HEAD, "the request is longer than {MAX_HEAD} bytes");
        ensure!(tls.read_buf(&mut head).await? > 0, "the peer closed before its request");
        let mut headers = [httparse::EMPTY_HEADER; 32];
        let mut request = httparse::Request::new(&mut headers);
        let httparse::Status::Complete(size) = request.parse(&head)? else { continue };
        let header = |name: &str| {
            request.headers.iter().find(|header| header.name.eq_ignore_ascii_case(name)).map(|header| header.value)
        };
        let (Some("GET"), Some(CONNECT_PATH), Some(key), Some(name)) =
            (request.method, request.path, header("Sec-WebSocket-Key"), header(NAME_HEADER))
        else {
            bail!("the request is not edgecore's WebSocket upgrade of {CONNECT_PATH}");
        };
        ensure!(size == head.len(), "the peer sent data before the upgrade");
        return Ok(Greeting {
            node: String::from_utf8_lossy(name).parse()?,
            accept_key: websocket::accept_key(key),
            intermediary: Intermediary::by_headers(request.headers.iter().map(|header| header.name)),
        });
    }
}
