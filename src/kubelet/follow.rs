//! A followed log that outlives its tunnel.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::{Context, anyhow, bail};
use bytes::{Bytes, BytesMut};
use futures::future::BoxFuture;
use http::StatusCode;
use http::header::DATE;
use k8s_openapi::jiff::Timestamp;
use tokio::time::{Instant, sleep, timeout};
use tokio_util::task::AbortOnDropHandle;

use super::log_cursor::{LONGEST_STAMP, LogCursor, PlaceLost};
use crate::auth::{Permit, Revocation};
use crate::exchange::{EdgeBody, NodeFault, ReadError, Source, flag, open_stream, parameter, read_head};
use crate::tunnel::{Cut, Purpose, Registry};
use crate::wire::http::{BodyDecoder, Head};
use crate::wire::tunnel::EdgeRequest;

/// How long edged may be silent before it has sent the place again.
const SEARCH_SILENCE: Duration = Duration::from_secs(10);
/// After edgecore restarts, its tunnel is up before edged knows its pods.
const RETRY_AFTER: Duration = Duration::from_secs(1);
/// `Date` has whole seconds, so a smaller step of the edge's clock cannot be seen.
const CLOCK_NOISE: Duration = Duration::from_secs(1);
/// The parameters that say where a log starts and ends. They apply to the first request alone.
const BOUNDS: [&str; 5] = ["limitBytes", "sinceSeconds", "sinceTime", "tail", "tailLines"];

/// What a caller asked of a followed log.
#[derive(Clone)]
pub(super) struct Following {
    query: String,
    limit: Option<usize>,
}

impl Following {
    /// Has `request` ask for the time of each line, if it follows a log.
    pub(super) fn arrange(request: &mut EdgeRequest) -> Option<Self> {
        let query = request.query.clone();
        // edged gets to refuse a limit that is no number.
        let limit = parameter(&query, "limitBytes").map(|limit| limit.parse::<usize>()).transpose().ok()?;
        if request.method != "GET" || !flag(&query, "follow") || flag(&query, "previous") {
            return None;
        }
        // edged counts the times too, and the shortest line has one byte.
        let with_times = limit.map(|limit| limit.saturating_mul(LONGEST_STAMP + 1).min(usize::MAX >> 1).to_string());
        request.query = with_timestamps(&query, &["limitBytes"], with_times.map(|limit| ("limitBytes", limit)));
        request.headers.remove("Accept-Encoding");
        Some(Self { query, limit })
    }
}

fn with_timestamps(query: &str, without: &[&str], added: Option<(&str, String)>) -> String {
    let kept = form_urlencoded::parse(query.as_bytes())
        .filter(|(name, _)| name != "timestamps" && !without.contains(&&**name));
    let mut query = form_urlencoded::Serializer::new(String::new());
    query.extend_pairs(kept).append_pair("timestamps", "true").extend_pairs(added).finish()
}

/// What it takes to ask edged for the log again.
pub(super) struct Again {
    pub tunnels: Arc<Registry>,
    pub permit: Permit,
    pub request: EdgeRequest,
    pub purpose: Purpose,
    pub patience: Duration,
}

/// The text of a followed log, from as many streams as it takes.
pub(super) struct Follower {
    again: Again,
    body: Option<EdgeBody>,
    cursor: LogCursor,
    bytes_left: usize,
    clock: EdgeClock,
    /// It lasts across streams, so that a tunnel that keeps dropping puts off no check of the right.
    revoked: AbortOnDropHandle<Revocation>,
}

impl Follower {
    pub(super) fn new(following: &Following, again: Again, head: &Head, body: EdgeBody) -> Self {
        let mut cursor = LogCursor::default();
        cursor.keeps_times = flag(&following.query, "timestamps");
        cursor.is_tail = ["tail", "tailLines"].iter().any(|name| parameter(&following.query, name).is_some());
        let permit = again.permit.clone();
        Self {
            again,
            body: Some(body),
            cursor,
            bytes_left: following.limit.unwrap_or(usize::MAX),
            clock: EdgeClock { last: date_of(head), setback: Duration::ZERO },
            revoked: AbortOnDropHandle::new(tokio::spawn(async move { permit.revoked().await })),
        }
    }

    async fn next(&mut self) -> Result<Option<Bytes>, ReadError> {
        let mut output = BytesMut::new();
        while let Some(body) = self.body.as_mut().filter(|_| output.is_empty() && self.bytes_left > 0) {
            let received = match self.cursor.is_searching() {
                true => timeout(SEARCH_SILENCE, body.next_bytes()).await.unwrap_or(Err(anyhow!(PlaceLost).into())),
                false => body.next_bytes().await,
            };
            match received {
                Ok(Some(bytes)) => self.cursor.take(&bytes, &mut output).map_err(|lost| anyhow!(lost))?,
                Ok(None) => {
                    self.body = None;
                    self.cursor.finish(&mut output).map_err(|lost| anyhow!(lost))?;
                }
                Err(ReadError::Cut(cut @ Cut::TunnelEnded(_))) => {
                    self.body = None;
                    self.resume().await.map_err(|why| anyhow!("{cut}, and the log cannot go on, because {why}"))?;
                }
                Err(cut) => return Err(cut),
            }
        }
        output.truncate(self.bytes_left);
        self.bytes_left -= output.len();
        Ok(Some(output.freeze()).filter(|output| !output.is_empty()))
    }

    async fn resume(&mut self) -> anyhow::Result<()> {
        let since = self.cursor.rewind().context("it had no line yet to go on from")?;
        tokio::select! {
            biased;
            revocation = &mut self.revoked => Err(revocation?.into()),
            body = self.again.ask_until_answered(since, &mut self.clock) => body.map(|body| self.body = Some(body)),
        }
    }
}

impl Source for Follower {
    fn next_bytes(&mut self) -> BoxFuture<'_, Result<Option<Bytes>, ReadError>> {
        Box::pin(self.next())
    }
}

/// Why asking for the log again has failed.
#[derive(Debug, thiserror::Error)]
enum AskError {
    #[error(transparent)]
    Open(#[from] NodeFault),
    #[error(transparent)]
    Read(#[from] ReadError),
    #[error("edged now answers {0}")]
    Status(StatusCode),
}

impl Again {
    async fn ask_until_answered(&self, since: Timestamp, clock: &mut EdgeClock) -> anyhow::Result<EdgeBody> {
        let deadline = Instant::now() + self.patience;
        loop {
            self.tunnels.await_redial(self.permit.node(), self.patience).await;
            let asked = Instant::now();
            let problem = match timeout(SEARCH_SILENCE, self.ask(since.checked_sub(clock.setback)?)).await {
                Ok(Ok((head, _))) if clock.has_gone_back(asked, date_of(&head)) => {
                    anyhow!("the node's clock keeps going back")
                }
                Ok(Ok((_, body))) => return Ok(body),
                Ok(Err(AskError::Open(NodeFault::Offline(..)))) => {
                    bail!(
                        "the node is not back at this gateway, which waits for {:?} at most (limits.logResume)",
                        self.patience
                    )
                }
                Ok(Err(problem)) => problem.into(),
                Err(_) => anyhow!("edged does not answer"),
            };
            if Instant::now() >= deadline {
                return Err(problem);
            }
            sleep(RETRY_AFTER).await;
        }
    }

    async fn ask(&self, since: Timestamp) -> Result<(Head, EdgeBody), AskError> {
        let query = with_timestamps(&self.request.query, &BOUNDS, Some(("sinceTime", format!("{since:.0}"))));
        let request = EdgeRequest { query, ..self.request.clone() };
        let mut stream = open_stream(&self.tunnels, &self.permit, &request, &self.purpose)?;
        let (head, input) = read_head(&mut stream).await?;
        if head.status != StatusCode::OK {
            return Err(AskError::Status(head.status));
        }
        let body = EdgeBody::new(stream, input, BodyDecoder::of(&head).map_err(ReadError::from)?);
        Ok((head, body))
    }
}

/// A time by the edge's clock, and when it arrived.
type Reading = (SystemTime, Instant);

/// Lines that are written after the edge's clock has gone back have earlier times, and edged would leave them out.
struct EdgeClock {
    last: Option<Reading>,
    /// How far it has gone back since the log began.
    setback: Duration,
}

impl EdgeClock {
    fn has_gone_back(&mut self, asked: Instant, reading: Option<Reading>) -> bool {
        let expected = std::mem::replace(&mut self.last, reading).map(|(date, seen)| date + (asked - seen));
        let behind = expected.zip(reading).and_then(|(expected, (date, _))| expected.duration_since(date).ok());
        behind.filter(|behind| *behind > CLOCK_NOISE).inspect(|behind| self.setback += *behind).is_some()
    }
}

fn date_of(head: &Head) -> Option<Reading> {
    Some((httpdate::parse_http_date(head.headers.get(DATE)?.to_str().ok()?).ok()?, Instant::now()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_step_back_of_the_edges_clock_is_seen_once_and_remembered() {
        let start = Instant::now();
        let at = |ours, edges| (SystemTime::UNIX_EPOCH + Duration::from_secs(edges), start + Duration::from_secs(ours));
        let mut clock = EdgeClock { last: Some(at(0, 9000)), setback: Duration::ZERO };
        for (reading, has_gone_back, setback) in [
            (at(10, 9009), false, 0),
            (at(20, 9500), false, 0),
            (at(30, 5910), true, 3600),
            (at(40, 5920), false, 3600),
        ] {
            assert_eq!(
                (clock.has_gone_back(reading.1, Some(reading)), clock.setback.as_secs()),
                (has_gone_back, setback)
            );
        }
    }
}
