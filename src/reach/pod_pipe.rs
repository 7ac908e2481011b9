//! One TCP connection into a pod, through edged's port-forward.

use std::net::Ipv4Addr;
use std::time::Duration;

use anyhow::{anyhow, bail, ensure};
use bytes::{Bytes, BytesMut};
use futures::future::BoxFuture;
use http::StatusCode;

use crate::exchange::{Cargo, EdgeBody, ReadError, Source, Splice, read_head};
use crate::pods::Pod;
use crate::telemetry::printable;
use crate::tunnel::{Flow, Sender, Stream};
use crate::wire::Protocol;
use crate::wire::http::BodyDecoder;
use crate::wire::port_forward::PortForward;
use crate::wire::spdy::Frame;
use crate::wire::tunnel::{EdgePath, EdgeRequest};

/// A runtime sends no data before its replies, and nobody takes any until then.
const MAX_EARLY_OUTPUT: usize = 64 << 10;

pub(super) struct PodPipe {
    stream: Stream,
    sender: Sender,
    /// Paces what goes to the edge. The gateway itself is its caller.
    splice: Splice,
    forward: PortForward,
    from_edge: BytesMut,
    message: Option<Bytes>,
}

impl PodPipe {
    /// With the UID, a later pod of the same name is not reached in this one's place.
    pub(super) fn request(pod: &Pod, edged_port: u16) -> EdgeRequest {
        let headers = [
            ("Connection", "Upgrade"),
            ("Upgrade", Protocol::Spdy.name()),
            ("X-Stream-Protocol-Version", "portforward.k8s.io"),
        ];
        let segments = ["/portForward", &pod.key].into_iter().chain(pod.uid.as_deref());
        EdgeRequest {
            method: "POST",
            address: (Ipv4Addr::LOCALHOST, edged_port).into(),
            path: EdgePath::Plain(segments.collect::<Vec<_>>().join("/")),
            query: String::new(),
            headers: headers.into_iter().map(|(name, value)| (name.into(), vec![value.into()])).collect(),
        }
    }

    /// `stream` was opened with `request`. A closed port shows only later, as the pipe's ending.
    pub(super) async fn open(mut stream: Stream, port: u16) -> anyhow::Result<Self> {
        let (head, input) = read_head(&mut stream).await.map_err(|error| match error {
            ReadError::NoAnswer => {
                anyhow!("{error}. An edgecore before 1.12 does that because it is too old for port-forward; upgrade it")
            }
            error => error.into(),
        })?;
        if head.status != StatusCode::SWITCHING_PROTOCOLS {
            let text = EdgeBody::new(stream, input, BodyDecoder::of(&head)?).beginning().await?;
            let text = printable(String::from_utf8_lossy(&text).trim());
            bail!("edged refused to forward the port, with status {}: {text}", head.status.as_u16());
        }
        let mut splice = Splice::new(Protocol::Spdy.dialect(&head.headers, Cargo::KnownPort), input);
        let forward = PortForward::open(port, &mut splice.from_caller);
        let mut pipe =
            Self { sender: stream.sender(), stream, splice, forward, from_edge: BytesMut::new(), message: None };
        while !pipe.forward.is_accepted() && pipe.ending().is_none() {
            ensure!(
                pipe.forward.output.len() <= MAX_EARLY_OUTPUT,
                "the node sent data before it had accepted the connection"
            );
            pipe.advance(Flow::Free).await?;
        }
        Ok(pipe)
    }

    pub(super) fn has_room(&self) -> bool {
        self.splice.from_caller.is_empty() && self.message.is_none()
    }

    pub(super) fn write(&mut self, data: &[u8]) {
        PortForward::write(data, &mut self.splice.from_caller);
    }

    pub(super) fn close(&mut self) {
        PortForward::close(&mut self.splice.from_caller);
    }

    /// For the runtime's idle timer.
    pub(super) fn keep_alive(&mut self) -> anyhow::Result<()> {
        if self.has_room() {
            Frame::ping(1).encode(&mut self.splice.from_caller);
            self.message = self.splice.next_for_edge()?.or_else(|| self.splice.keepalive());
        }
        Ok(())
    }

    pub(super) fn take_output(&mut self) -> BytesMut {
        std::mem::take(&mut self.forward.output)
    }

    /// Output may still wait to be taken.
    pub(super) fn ending(&self) -> Option<anyhow::Result<()>> {
        let explain = |words: String| match words.contains("connection refused") {
            true => anyhow!("the port is closed on the pod's loopback, which is what port-forward dials"),
            false => anyhow!("{}", printable(&words)),
        };
        Some(self.forward.ending()?.map_err(explain))
    }

    /// How long the pod has neither read nor written although input waits.
    pub(super) fn stuck_for(&self) -> Duration {
        self.stream.stuck_for()
    }

    /// Sends one message or receives some if the output is free. Safe to cancel.
    pub(super) async fn advance(&mut self, output: Flow) -> anyhow::Result<()> {
        if self.message.is_none() {
            self.message = self.splice.next_for_edge()?;
        }
        self.stream.note_input(self.splice.input_flow());
        tokio::select! {
            () = self.sender.send(self.message.clone().unwrap_or_default()), if self.message.is_some() => self.message = None,
            received = self.stream.recv(), if output == Flow::Free => {
                let Some(bytes) = received? else { bail!("the node ended the stream abruptly") };
                self.splice.take_from_edge(bytes, &mut self.from_edge)?;
                self.forward.decode(&mut self.from_edge)?;
                if self.from_edge.is_empty() {
                    self.from_edge = BytesMut::new();
                }
            }
            else => std::future::pending().await,
        }
        Ok(())
    }
}

impl Source for PodPipe {
    fn next_bytes(&mut self) -> BoxFuture<'_, Result<Option<Bytes>, ReadError>> {
        Box::pin(async {
            loop {
                match (self.take_output(), self.ending()) {
                    (output, _) if !output.is_empty() => return Ok(Some(output.freeze())),
                    (_, Some(ending)) => return Ok(ending.map(|()| None)?),
                    (_, None) => self.advance(Flow::Free).await?,
                }
            }
        })
    }
}
