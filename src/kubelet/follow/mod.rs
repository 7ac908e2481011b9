//! A followed log that outlives its tunnel.
//!
//! After a drop, the log's last lines are read, and the cursor looks for its place among them. If too much was written
//! meanwhile, the log is read from the place's time instead. Only then is it followed again, since edged lets go of a
//! followed log late. If it has outrun the tail by then, it is caught up by time once more, with a longer tail.

mod again;
mod clock;
mod cursor;
mod leftovers;
mod query;

use std::time::Duration;

pub(super) use again::Again;
use anyhow::anyhow;
use bytes::{Bytes, BytesMut};
use futures::future::BoxFuture;
pub(super) use leftovers::Leftovers;
pub(super) use query::Following;
use tokio::time::timeout;
use tokio_util::task::AbortOnDropHandle;

use self::again::Obstacle;
use self::clock::EdgeClock;
use self::cursor::{LogCursor, PlaceLost, Search};
use self::leftovers::QuietResumes;
use self::query::Reading;
use crate::auth::Revocation;
use crate::exchange::{EdgeBody, ReadError, Source, flag, parameter};
use crate::tunnel::Cut;
use crate::wire::http::Head;

/// The lines that are read again after a drop. A log that outruns them gets four times as many.
const FIRST_TAIL: usize = 64;
const LONGEST_TAIL: usize = 1 << 18;
/// A followed tail has no end to show that the place is not in it, so silence has to.
const TAIL_SILENCE: Duration = Duration::from_secs(5);

/// The text of a followed log, from as many streams as it takes.
pub(super) struct Follower {
    again: Again,
    body: Option<EdgeBody>,
    cursor: LogCursor,
    bytes_left: usize,
    /// `None` until the first drop.
    resume: Option<Resume>,
    quiet_resumes: QuietResumes,
    clock: EdgeClock,
    /// It lasts across streams, so that a tunnel that keeps dropping puts off no check of the right.
    revoked: AbortOnDropHandle<Revocation>,
}

/// How far the log has come since the last drop.
struct Resume {
    drop: Cut,
    stage: Stage,
    tail: usize,
    has_read_by_time: bool,
    clock_went_back: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    ReadingTail,
    ReadingByTime,
    Following,
}

/// How one of the log's streams has stopped.
enum Stop {
    Dropped(Cut),
    Ended,
    Lost(PlaceLost),
    Silent,
}

impl Follower {
    pub(super) fn new(again: Again, head: &Head, body: EdgeBody) -> Self {
        let Following { query, limit, .. } = &again.following;
        let mut cursor = LogCursor::default();
        cursor.keeps_times = flag(query, "timestamps");
        cursor.is_tail = ["tail", "tailLines"].iter().any(|name| parameter(query, name).is_some());
        let permit = again.permit.clone();
        Self {
            bytes_left: limit.unwrap_or(usize::MAX),
            again,
            body: Some(body),
            cursor,
            resume: None,
            quiet_resumes: QuietResumes::default(),
            clock: EdgeClock::of(head),
            revoked: AbortOnDropHandle::new(tokio::spawn(async move { permit.revoked().await })),
        }
    }

    async fn next(&mut self) -> Result<Option<Bytes>, ReadError> {
        let mut output = BytesMut::new();
        while output.is_empty() && self.body.is_some() && self.bytes_left > 0 {
            if let Some(stop) = self.read(&mut output).await? {
                self.body = None;
                if let Err(obstacle) = Box::pin(self.go_on(stop)).await {
                    return Err(Box::pin(self.explain(obstacle)).await);
                }
            }
        }
        if !output.is_empty() {
            self.quiet_resumes = QuietResumes::default();
        }
        output.truncate(self.bytes_left);
        self.bytes_left -= output.len();
        Ok(Some(output.freeze()).filter(|output| !output.is_empty()))
    }

    /// Reads once from the current stream, and says if that has stopped.
    async fn read(&mut self, output: &mut BytesMut) -> Result<Option<Stop>, ReadError> {
        let patience = match &self.resume {
            Some(resume) if resume.stage != Stage::Following => self.again.limits.first_byte,
            _ if self.cursor.is_searching() => TAIL_SILENCE,
            _ => Duration::MAX,
        };
        let Some(body) = &mut self.body else { return Ok(None) };
        Ok(match timeout(patience, body.next_bytes()).await {
            Ok(Ok(Some(bytes))) => self.cursor.take(&bytes, output).err().map(Stop::Lost),
            Ok(Ok(None)) => Some(self.cursor.finish(output).map_or_else(Stop::Lost, |()| Stop::Ended)),
            Ok(Err(ReadError::Cut(cut @ Cut::TunnelEnded(_)))) => Some(Stop::Dropped(cut)),
            Ok(Err(error)) => return Err(error),
            Err(_) => Some(Stop::Silent),
        })
    }

    /// Opens the next stream, unless the log has ended.
    async fn go_on(&mut self, mut stop: Stop) -> Result<(), Obstacle> {
        while self.plan(stop)? {
            match self.ask().await {
                Err(Obstacle::Read(ReadError::Cut(cut @ Cut::TunnelEnded(_)))) => stop = Stop::Dropped(cut),
                asked => return asked,
            }
        }
        Ok(())
    }

    /// Decides on the next reading, and says whether there is one.
    fn plan(&mut self, stop: Stop) -> Result<bool, Obstacle> {
        let stage = self.resume.as_ref().map_or(Stage::Following, |resume| resume.stage);
        match (stop, &mut self.resume) {
            (Stop::Dropped(drop), earlier) => {
                let clock_went_back =
                    stage != Stage::Following && earlier.as_ref().is_some_and(|it| it.clock_went_back);
                *earlier = Some(Resume {
                    drop,
                    stage: Stage::ReadingTail,
                    tail: FIRST_TAIL,
                    has_read_by_time: false,
                    clock_went_back,
                });
                if !self.quiet_resumes.add(&self.again.leftovers, self.again.permit.node()) {
                    return Err(Obstacle::TooManyResumes(self.quiet_resumes.count()));
                }
            }
            (Stop::Ended, Some(resume)) if stage != Stage::Following => resume.stage = Stage::Following,
            (Stop::Ended, _) => return Ok(false),
            (Stop::Lost(PlaceLost::Missing), Some(resume)) if stage == Stage::ReadingTail => {
                resume.stage = Stage::ReadingByTime
            }
            (Stop::Lost(PlaceLost::Missing) | Stop::Silent, Some(resume)) if stage == Stage::Following => {
                (resume.stage, resume.tail) = (Stage::ReadingByTime, resume.tail * 4);
                if resume.tail > LONGEST_TAIL {
                    return Err(Obstacle::NeverCatchesUp);
                }
            }
            (Stop::Lost(lost), _) => return Err(lost.into()),
            (Stop::Silent, _) => return Err(Obstacle::Silent(self.again.limits.first_byte)),
        }
        Ok(true)
    }

    async fn ask(&mut self) -> Result<(), Obstacle> {
        let Some(resume) = &mut self.resume else { return Ok(()) };
        resume.has_read_by_time |= resume.stage == Stage::ReadingByTime;
        let search = match resume.stage {
            Stage::ReadingByTime => Search::ToTheEnd,
            stage => Search::Tail { lines: resume.tail, may_begin_at_place: stage == Stage::Following },
        };
        let since = self.cursor.rewind(search).ok_or(Obstacle::NoLine)?;
        let reading = match resume.stage {
            Stage::ReadingTail => Reading::Tail(resume.tail),
            Stage::ReadingByTime => Reading::Since(since),
            Stage::Following => Reading::Follow(resume.tail),
        };
        let (asked, head, body) = tokio::select! {
            biased;
            Ok(revocation) = &mut self.revoked => return Err(Obstacle::Revoked(revocation)),
            answer = self.again.ask_until_answered(reading) => answer?,
        };
        let earlier = std::mem::replace(&mut self.clock, EdgeClock::of(&head));
        resume.clock_went_back |= earlier.is_ahead_of(&self.clock, asked);
        if resume.clock_went_back && resume.has_read_by_time {
            return Err(Obstacle::ClockWentBack);
        }
        self.body = Some(body);
        Ok(())
    }

    async fn explain(&mut self, obstacle: Obstacle) -> ReadError {
        let may_be_deleted = matches!(obstacle, Obstacle::PlaceLost(_) | Obstacle::Status(_));
        let why = if may_be_deleted && self.again.is_pod_deleted().await { Obstacle::PodDeleted } else { obstacle };
        let drop = self.resume.as_ref().map(|resume| format!("{}, and ", resume.drop)).unwrap_or_default();
        anyhow!("{drop}the log cannot go on, because {why}").into()
    }
}

impl Source for Follower {
    fn next_bytes(&mut self) -> BoxFuture<'_, Result<Option<Bytes>, ReadError>> {
        Box::pin(self.next())
    }
}
