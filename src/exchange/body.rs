//! Reads an HTTP answer from the edge, and passes its body on so that a cut never looks complete.

use std::io;

use bytes::{Bytes, BytesMut};
use futures::future::BoxFuture;
use futures::stream::unfold;
use http_body_util::{BodyExt, StreamBody};
use hyper::body::Frame;

use super::log_text::LogText;
use crate::https::{Body, RequestAudit, whole};
use crate::telemetry::Ending;
use crate::tunnel::{Cut, Stream};
use crate::wire::http::{BadAnswer, BodyDecoder, Head};

const MAX_REFUSAL_BODY: usize = 64 << 10;

/// Why an answer cannot be read to its end.
#[derive(Debug, thiserror::Error)]
pub(crate) enum ReadError {
    #[error(transparent)]
    Cut(#[from] Cut),
    #[error("the node closed the stream without an answer")]
    NoAnswer,
    #[error(transparent)]
    BadAnswer(#[from] BadAnswer),
    #[error("the node ended the stream before its answer was complete")]
    Incomplete,
    /// What the stream carries is at fault, such as its gzip. Trying again would not help.
    #[error("{0}")]
    Content(#[from] anyhow::Error),
}

/// Where an answer's bytes come from.
pub(crate) trait Source: Send + 'static {
    /// `None` at their end.
    fn next_bytes(&mut self) -> BoxFuture<'_, Result<Option<Bytes>, ReadError>>;
}

impl Source for Stream {
    fn next_bytes(&mut self) -> BoxFuture<'_, Result<Option<Bytes>, ReadError>> {
        Box::pin(async { Ok(self.recv().await?) })
    }
}

/// Reads an answer's head, and returns it with what arrived behind it.
pub(crate) async fn read_head(source: &mut impl Source) -> Result<(Head, BytesMut), ReadError> {
    let mut input = BytesMut::new();
    loop {
        input.extend_from_slice(&source.next_bytes().await?.ok_or(ReadError::NoAnswer)?);
        if let Some(head) = Head::parse(&mut input)? {
            return Ok((head, input));
        }
    }
}

pub(super) fn finished(bytes: Bytes, mut audit: RequestAudit) -> Body {
    audit.traffic().count_to_caller(bytes.len());
    audit.end(Ending::Complete);
    whole(bytes)
}

/// The body of an edge's answer.
pub(crate) struct EdgeBody {
    source: Box<dyn Source>,
    input: BytesMut,
    decoder: BodyDecoder,
    /// What `read_ahead` has read, and how that ended if it failed.
    ahead: BytesMut,
    failure: Option<ReadError>,
}

impl EdgeBody {
    /// Starts reading a body. `input` is what arrived behind the head.
    pub(crate) fn new(source: impl Source, input: BytesMut, decoder: BodyDecoder) -> Self {
        Self { source: Box::new(source), input, decoder, ahead: BytesMut::new(), failure: None }
    }

    fn is_done(&self) -> bool {
        self.decoder == BodyDecoder::Done && self.ahead.is_empty()
    }

    /// Reads up to `most` bytes before any is passed on, and fails if the tunnel ends meanwhile. Safe to cancel.
    pub(crate) async fn read_ahead(&mut self, most: usize) -> Result<(), Cut> {
        while self.ahead.len() < most && self.failure.is_none() {
            match self.decode().await {
                Ok(Some(piece)) => self.ahead.extend_from_slice(&piece),
                Ok(None) => break,
                Err(ReadError::Cut(cut @ Cut::TunnelEnded(_))) => return Err(cut),
                Err(error) => self.failure = Some(error),
            }
        }
        Ok(())
    }

    /// The audit line is written when the caller has taken the body, or has left.
    pub(super) fn stream(self, audit: RequestAudit, log_text: Option<LogText>) -> Body {
        if self.is_done() {
            return finished(Bytes::new(), audit);
        }
        let frames = unfold(StreamedBody { body: self, audit, log_text, is_cut: false }, async |mut streamed| {
            Some((streamed.next().await?.map(Frame::data), streamed))
        });
        StreamBody::new(frames).boxed_unsync()
    }

    async fn next(&mut self) -> Result<Option<Bytes>, ReadError> {
        if !self.ahead.is_empty() {
            return Ok(Some(std::mem::take(&mut self.ahead).freeze()));
        }
        match self.failure.take() {
            Some(error) => Err(error),
            None => self.decode().await,
        }
    }

    async fn decode(&mut self) -> Result<Option<Bytes>, ReadError> {
        while self.decoder != BodyDecoder::Done {
            let piece = self.decoder.decode(&mut self.input)?;
            if !piece.is_empty() {
                return Ok(Some(piece));
            }
            if self.decoder != BodyDecoder::Done {
                self.refill().await?;
            }
        }
        Ok(None)
    }

    async fn refill(&mut self) -> Result<(), ReadError> {
        if self.input.is_empty() {
            self.input = BytesMut::new();
        }
        match self.source.next_bytes().await? {
            Some(bytes) => self.input.unsplit(bytes.into()),
            None if self.decoder == BodyDecoder::UntilEnd => self.decoder = BodyDecoder::Done,
            None => return Err(ReadError::Incomplete),
        }
        Ok(())
    }

    /// Reads enough of the body to show a refusal.
    pub(crate) async fn beginning(mut self) -> Result<Bytes, ReadError> {
        let mut gathered = Vec::new();
        while gathered.len() < MAX_REFUSAL_BODY
            && let Some(piece) = self.next().await?
        {
            gathered.extend_from_slice(&piece);
        }
        Ok(gathered.into())
    }
}

impl Source for EdgeBody {
    fn next_bytes(&mut self) -> BoxFuture<'_, Result<Option<Bytes>, ReadError>> {
        Box::pin(self.next())
    }
}

struct StreamedBody {
    body: EdgeBody,
    audit: RequestAudit,
    log_text: Option<LogText>,
    is_cut: bool,
}

impl StreamedBody {
    /// An error breaks the connection or resets the stream, so that a cut never looks complete.
    async fn next(&mut self) -> Option<io::Result<Bytes>> {
        if !self.is_cut {
            match self.body.next().await {
                Ok(piece) => {
                    self.audit.traffic().count_to_caller(piece.as_ref().map_or(0, Bytes::len));
                    if let Some((text, piece)) = self.log_text.as_mut().zip(piece.as_ref()) {
                        text.note(piece);
                    }
                    if self.body.is_done() {
                        self.audit.end(Ending::Complete);
                    }
                    return piece.map(Ok);
                }
                Err(cut) => {
                    self.is_cut = true;
                    self.audit.end(Ending::Cut(cut.to_string()));
                    let line = self.log_text.as_ref().map(|text| text.cut_line(&cut.to_string()));
                    if let Some(line) = line.filter(|line| !line.is_empty()) {
                        return Some(Ok(line));
                    }
                }
            }
        }
        Some(Err(io::ErrorKind::ConnectionAborted.into()))
    }
}
