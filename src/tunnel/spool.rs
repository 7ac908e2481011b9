//! Disk space for what a slow caller has not read yet.

use std::collections::VecDeque;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Context;
use parking_lot::Mutex;
use prometheus_client::metrics::gauge::Gauge;
use rustix::fs::{FallocateFlags, fallocate};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::{Cut, RequestKind};
use crate::config::Limits;
use crate::telemetry::{Throttle, warn_throttled};
use crate::wire::NodeName;

const READ_SIZE: u64 = 128 << 10;
/// What may wait in memory for the disk, for one stream and for all. A healthy disk needs a fraction.
const UNWRITTEN_PER_STREAM: u64 = 16 << 20;
const UNWRITTEN_TOTAL: u32 = 128 << 20;
const SLOW_DISK: &str = "what the disk of spoolDir could take in time";

/// The budget that all spools share.
pub(crate) struct SpoolSpace {
    folder: PathBuf,
    pub(super) in_memory: usize,
    per_stream: u64,
    total: u64,
    used: Mutex<u64>,
    unwritten: Arc<Semaphore>,
    gauge: Gauge,
    warnings: Throttle,
}

impl SpoolSpace {
    /// Makes the budget for spools in `folder`.
    pub(crate) fn new(folder: PathBuf, limits: &Limits, gauge: Gauge) -> anyhow::Result<Arc<Self>> {
        std::fs::create_dir_all(&folder).and_then(|()| tempfile::tempfile_in(&folder)).with_context(|| {
            format!("cannot write to {}; set spoolDir to a folder that this user may write", folder.display())
        })?;
        Ok(Arc::new(Self {
            folder,
            in_memory: limits.stream_buffer.in_memory(),
            per_stream: limits.spool_per_stream.bytes(),
            total: limits.spool_total.bytes(),
            used: Mutex::new(0),
            unwritten: Arc::new(Semaphore::new(UNWRITTEN_TOTAL as usize)),
            gauge,
            warnings: Throttle::default(),
        }))
    }

    /// Takes `size` for a stream whose backlog then is `backlog`, or names the limit in the way.
    fn take(&self, size: u64, backlog: u64, kind: RequestKind) -> Result<(), &'static str> {
        // The last eighth is for short backlogs, so that a few stalled callers cannot get every
        // stream cut that lags for a moment.
        let ceiling = match backlog <= self.total / 256 {
            // Anonymous callers leave the other half to kubectl.
            _ if kind == RequestKind::Reach => self.total / 2,
            true => self.total,
            false => self.total - self.total / 8,
        };
        let mut used = self.used.lock();
        if backlog > self.per_stream {
            return Err("limits.spoolPerStream");
        }
        if *used + size > ceiling {
            return Err("limits.spoolTotal");
        }
        *used += size;
        self.gauge.inc_by(size.cast_signed());
        Ok(())
    }

    pub(super) fn warn(&self, node: &NodeName, cut: &Cut) {
        warn_throttled!(self.warnings, %node, "the spool cannot take a stream's backlog: {cut}");
    }

    fn give_back(&self, size: u64) {
        *self.used.lock() -= size;
        self.gauge.dec_by(size.cast_signed());
    }
}

/// A queue of bytes in an unlinked file. Its methods only keep the books; the blocking work
/// comes back as closures, to be run off the runtime and without a lock.
pub(super) struct Spool {
    space: Arc<SpoolSpace>,
    kind: RequestKind,
    file: Option<Arc<File>>,
    read: u64,
    written: u64,
    reserved: u64,
    /// The bytes from `written` to `reserved`, less those of a write that is under way.
    queued: VecDeque<(Vec<u8>, OwnedSemaphorePermit)>,
}

impl Spool {
    pub(super) fn new(space: Arc<SpoolSpace>, kind: RequestKind) -> Self {
        Self { space, kind, file: None, read: 0, written: 0, reserved: 0, queued: VecDeque::new() }
    }

    /// Whether nothing is in the file or on its way there.
    pub(super) fn is_empty(&self) -> bool {
        self.read == self.reserved
    }

    /// Takes all of `data`, or returns the name of the limit that stands in the way.
    pub(super) fn queue(&mut self, data: &mut Vec<u8>) -> Result<(), &'static str> {
        let size = data.len() as u64;
        let permits = u32::try_from(size).unwrap_or(u32::MAX).min(UNWRITTEN_TOTAL);
        let room = self.space.unwritten.clone().try_acquire_many_owned(permits).ok();
        let room = room.filter(|_| self.reserved - self.written < UNWRITTEN_PER_STREAM).ok_or(SLOW_DISK)?;
        self.space.take(size, self.reserved - self.read + size, self.kind)?;
        self.queued.push_back((std::mem::take(data), room));
        self.reserved += size;
        Ok(())
    }

    /// One write at a time. It gives the file and the size for `end_write`.
    pub(super) fn begin_write(&mut self) -> Option<impl FnOnce() -> io::Result<(Arc<File>, u64)> + use<>> {
        let (data, room) = self.queued.pop_front()?;
        let offset = self.written;
        let file = self.file.clone();
        let space = self.space.clone();
        Some(move || {
            let file = file.map_or_else(|| tempfile::tempfile_in(&space.folder).map(Arc::new), Ok)?;
            file.write_all_at(&data, offset)?;
            drop(room);
            Ok((file, data.len() as u64))
        })
    }

    pub(super) fn end_write(&mut self, file: Arc<File>, size: u64) {
        self.file = Some(file);
        match self.is_empty() {
            true => self.clear(),
            false => self.written += size,
        }
    }

    pub(super) fn begin_read(&self) -> Option<impl FnOnce() -> io::Result<Vec<u8>> + use<>> {
        let file = self.file.clone()?;
        let offset = self.read;
        let size = (self.written - self.read).min(READ_SIZE);
        let mut data = vec![0; usize::try_from(size).ok().filter(|size| *size > 0)?];
        Some(move || {
            file.read_exact_at(&mut data, offset)?;
            // From further back, so that the blocks that straddle two reads are freed too.
            let from = offset.saturating_sub(READ_SIZE);
            fallocate(&file, FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE, from, offset + size - from).ok();
            Ok(data)
        })
    }

    pub(super) fn end_read(&mut self, size: usize) {
        let size = (size as u64).min(self.written - self.read);
        self.read += size;
        self.space.give_back(size);
        if self.is_empty() {
            self.clear();
        }
    }

    pub(super) fn clear(&mut self) {
        self.space.give_back(self.reserved - self.read);
        self.read = 0;
        self.written = 0;
        self.reserved = 0;
        self.queued.clear();
        // Closing a large unlinked file frees its blocks, which can take a while.
        if let (Some(file), Ok(runtime)) = (self.file.take(), tokio::runtime::Handle::try_current()) {
            runtime.spawn_blocking(|| drop(file));
        }
    }
}

impl Drop for Spool {
    fn drop(&mut self) {
        if !self.is_empty() {
            self.clear();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::Size;

    #[test]
    fn long_backlogs_leave_room_for_short_ones() {
        let limits = Limits { spool_total: Size::kib(2048), ..Limits::default() };
        let space = SpoolSpace::new(std::env::temp_dir(), &limits, Gauge::default()).unwrap();
        let [mut stalled, mut lagging] = [(); 2].map(|()| Spool::new(space.clone(), RequestKind::Logs));
        while stalled.queue(&mut vec![0; 4096]).is_ok() {}
        assert!(lagging.queue(&mut vec![0; 4096]).is_ok());
        drop((stalled, lagging));
        assert_eq!(space.gauge.get(), 0);

        let mut anonymous = Spool::new(space.clone(), RequestKind::Reach);
        while anonymous.queue(&mut vec![0; 4096]).is_ok() {}
        assert_eq!(space.gauge.get(), 1024 << 10);
    }
}
