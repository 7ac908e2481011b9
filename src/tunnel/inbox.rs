//! What the edge has sent on one stream and the caller has not taken yet.
//!
//! The tunnel's reader must not wait for a caller, so the backlog goes to memory and then to
//! the spool. The spool holds the older bytes.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::task::{JoinHandle, spawn_blocking, yield_now};
use tokio::time::Instant;

use super::spool::{Spool, SpoolSpace};
use super::{Cut, RequestKind};

/// Whether bytes can move in one direction of a stream.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Flow {
    Free,
    Blocked,
}

pub(super) struct Inbox {
    state: Mutex<State>,
    memory_limit: usize,
    filled: Notify,
    emptied: Notify,
}

struct State {
    memory: Vec<u8>,
    spool: Spool,
    is_writing: bool,
    end: Option<Result<(), Cut>>,
    last_heard: Instant,
    blocked_since: Option<Instant>,
}

/// A read from the spool that is under way. It outlives a cancelled `take`, so no byte is lost.
pub(super) type PendingRead = Option<JoinHandle<io::Result<Vec<u8>>>>;

impl Inbox {
    pub(super) fn new(space: &Arc<SpoolSpace>, kind: RequestKind) -> Arc<Self> {
        let state = State {
            memory: Vec::new(),
            spool: Spool::new(space.clone(), kind),
            is_writing: false,
            end: None,
            last_heard: Instant::now(),
            blocked_since: None,
        };
        Arc::new(Self {
            state: Mutex::new(state),
            memory_limit: space.in_memory,
            filled: Notify::new(),
            emptied: Notify::new(),
        })
    }

    /// Returns whether a `spill` is due: the memory buffer is full, or the stream was cut.
    pub(super) fn put(&self, data: Vec<u8>) -> bool {
        let mut state = self.state.lock();
        if let Some(end) = &state.end {
            return end.is_err();
        }
        match state.memory.is_empty() {
            true => state.memory = data,
            false => state.memory.extend_from_slice(&data),
        }
        state.last_heard = Instant::now();
        self.filled.notify_one();
        state.memory.len() >= self.memory_limit
    }

    /// Hands the memory buffer to the spool, and does not wait for the disk. After an overflow
    /// nothing is lost, and it can be tried again.
    pub(super) async fn spill(self: &Arc<Self>) -> Result<(), Cut> {
        // Give the caller's task a chance to take the data, which saves the write to disk.
        yield_now().await;
        let State { memory, spool, is_writing, end, .. } = &mut *self.state.lock();
        end.clone().transpose()?;
        if memory.len() >= self.memory_limit {
            spool.queue(memory).map_err(Cut::Overflow)?;
            if !std::mem::replace(is_writing, true) {
                tokio::spawn(self.clone().write_queued());
            }
        }
        Ok(())
    }

    async fn write_queued(self: Arc<Self>) {
        let next_write = || {
            let mut state = self.state.lock();
            let write = state.spool.begin_write();
            state.is_writing = write.is_some();
            write
        };
        while let Some(write) = next_write() {
            match spawn_blocking(write).await.map_err(io::Error::other).flatten() {
                Ok((file, size)) => self.state.lock().spool.end_write(file, size),
                Err(error) => self.discard(Err(error.into())),
            }
            self.filled.notify_one();
            self.emptied.notify_one();
        }
    }

    /// Resolves when there may be room again, or the caller has left.
    pub(super) async fn progress(&self) {
        self.emptied.notified().await;
    }

    /// Ends the stream. The caller still gets the backlog first.
    pub(super) fn finish(&self, end: Result<(), Cut>) {
        self.state.lock().end.get_or_insert(end);
        self.filled.notify_one();
    }

    /// Frees the backlog at once.
    pub(super) fn discard(&self, end: Result<(), Cut>) {
        let mut state = self.state.lock();
        state.memory = Vec::new();
        state.end = Some(end);
        if !state.spool.is_empty() {
            state.spool.clear();
        }
        self.filled.notify_one();
        self.emptied.notify_one();
    }

    /// `None` once the edge has ended the stream and everything is taken. Safe to cancel.
    pub(super) async fn take(&self, pending: &mut PendingRead) -> Result<Option<Bytes>, Cut> {
        loop {
            if let Some(read) = pending {
                let read = read.await.map_err(io::Error::other).flatten();
                *pending = None;
                let data = read.map_err(Cut::from).inspect_err(|cut| self.discard(Err(cut.clone())))?;
                self.state.lock().spool.end_read(data.len());
                self.emptied.notify_one();
                return Ok(Some(data.into()));
            }
            {
                let mut state = self.state.lock();
                if let Some(read) = state.spool.begin_read() {
                    *pending = Some(spawn_blocking(read));
                    continue;
                }
                if state.spool.is_empty() && !state.memory.is_empty() {
                    self.emptied.notify_one();
                    return Ok(Some(std::mem::take(&mut state.memory).into()));
                }
                if let Some(end) = state.end.clone().filter(|_| state.spool.is_empty()) {
                    return end.map(|()| None);
                }
            }
            self.filled.notified().await;
        }
    }

    pub(super) fn note_input(&self, input: Flow) {
        let mut state = self.state.lock();
        state.blocked_since = (input == Flow::Blocked).then(|| state.blocked_since.unwrap_or_else(Instant::now));
    }

    /// How long nothing has moved either way although the caller has input waiting.
    pub(super) fn stuck_for(&self) -> Duration {
        let blocked = self.state.lock().blocked_since.map(|since| since.elapsed());
        blocked.unwrap_or_default().min(self.silence())
    }

    pub(super) fn since_last_heard(&self) -> Duration {
        self.state.lock().last_heard.elapsed()
    }

    /// How long the edge has sent nothing. It is zero while there is a backlog, since we may be holding the edge
    /// up.
    fn silence(&self) -> Duration {
        let state = self.state.lock();
        match state.memory.is_empty() && state.spool.is_empty() {
            true => state.last_heard.elapsed(),
            false => Duration::ZERO,
        }
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;
    use prometheus_client::metrics::gauge::Gauge;
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;
    use crate::config::{Limits, Size};

    #[tokio::test]
    async fn a_caller_that_keeps_up_needs_no_spool() {
        let limits = Limits::default();
        let used = Gauge::default();
        let inbox =
            Inbox::new(&SpoolSpace::new(std::env::temp_dir(), &limits, used.clone()).unwrap(), RequestKind::Logs);
        let caller = inbox.clone();
        tokio::spawn(async move { caller.take(&mut None).await });
        assert!(inbox.put(vec![0; limits.stream_buffer.in_memory()]));
        inbox.spill().await.unwrap();
        assert_eq!(used.get(), 0);
    }

    #[test]
    fn a_disk_that_hangs_holds_up_no_tunnel_and_takes_bounded_memory() {
        let runtime = tokio::runtime::Builder::new_current_thread().max_blocking_threads(1).build().unwrap();
        runtime.block_on(async {
            let (release, hung) = std::sync::mpsc::channel::<()>();
            spawn_blocking(move || hung.recv_timeout(Duration::from_secs(10)));
            let inbox = Inbox::new(
                &SpoolSpace::new(std::env::temp_dir(), &Limits::default(), Gauge::default()).unwrap(),
                RequestKind::Logs,
            );
            for _ in 0..16 {
                inbox.put(vec![7; 1 << 20]);
                inbox.spill().await.unwrap();
            }
            inbox.put(vec![7; 1 << 20]);
            assert!(inbox.spill().await.is_err_and(|cut| cut.to_string().contains("disk of spoolDir")));

            drop(release);
            inbox.finish(Ok(()));
            let mut taken = 0;
            let mut pending = None;
            while let Some(data) = inbox.take(&mut pending).await.unwrap() {
                taken += data.len();
            }
            assert_eq!(taken, 17 << 20);
        });
    }

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        /// A step of `None` is a take that is cancelled unless it is ready at once.
        #[test]
        fn bytes_come_out_in_order_and_the_budget_returns(steps in vec(proptest::option::of(1..20_000usize), 0..60)) {
            let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
            runtime.block_on(async {
                let limits = Limits { stream_buffer: Size::kib(8), spool_per_stream: Size::kib(64), ..Limits::default() };
                let used = Gauge::default();
                let inbox = Inbox::new(&SpoolSpace::new(std::env::temp_dir(), &limits, used.clone()).unwrap(), RequestKind::Logs);
                let mut sent = Vec::new();
                let mut taken = Vec::new();
                let mut pending = None;
                for step in steps {
                    let Some(size) = step else {
                        taken.extend(inbox.take(&mut pending).now_or_never().and_then(Result::unwrap).unwrap_or_default());
                        continue;
                    };
                    let data: Vec<u8> = (0..251).cycle().skip(sent.len() % 251).take(size).collect();
                    sent.extend_from_slice(&data);
                    if inbox.put(data) {
                        assert!(matches!(inbox.spill().await, Ok(()) | Err(Cut::Overflow("limits.spoolPerStream"))));
                    }
                    assert!(used.get() <= 64 << 10);
                }
                inbox.finish(Ok(()));
                while let Some(data) = inbox.take(&mut pending).await.unwrap() {
                    taken.extend(data);
                }
                assert!(taken == sent && used.get() == 0);
            });
        }
    }
}
