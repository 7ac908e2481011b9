//! Lines that are written by a thread of their own, so that a full pipe or a stuck disk stops nothing else.

use std::io::{self, Write};
use std::sync::Arc;
use std::sync::mpsc::{Sender, channel};
use std::time::{Duration, Instant};

use prometheus_client::metrics::counter::Counter;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

const FLUSH_WAIT: Duration = Duration::from_secs(1);

/// A bounded queue of lines for one destination.
pub struct Output {
    lines: Sender<(Vec<u8>, OwnedSemaphorePermit)>,
    capacity: usize,
    room: Arc<Semaphore>,
    dropped: Counter,
}

impl Output {
    /// Starts the thread that writes. Past `capacity` unwritten bytes, lines are dropped and counted.
    pub fn spawn(
        mut destination: impl Write + Send + 'static,
        capacity: usize,
        dropped: Counter,
        on_error: impl Fn(io::Error) + Send + 'static,
    ) -> io::Result<Self> {
        let (lines, queued) = channel::<(Vec<u8>, OwnedSemaphorePermit)>();
        let failures = dropped.clone();
        std::thread::Builder::new().name("output".into()).spawn(move || {
            for (line, _room) in queued {
                if let Err(error) = destination.write_all(&line) {
                    failures.inc();
                    on_error(error);
                }
            }
        })?;
        Ok(Self { lines, capacity, room: Arc::new(Semaphore::new(capacity)), dropped })
    }

    /// Queues a line.
    pub fn push(&self, line: Vec<u8>) {
        let room = line.len().try_into().ok().and_then(|size| self.room.clone().try_acquire_many_owned(size).ok());
        if room.and_then(|room| self.lines.send((line, room)).ok()).is_none() {
            self.dropped.inc();
        }
    }

    /// Queues a line that anyone can cause, which must leave half of the room to the others.
    pub fn push_if_roomy(&self, line: Vec<u8>) {
        match self.room.available_permits() > self.capacity / 2 {
            true => self.push(line),
            false => drop(self.dropped.inc()),
        }
    }

    /// Blocks for a second at most.
    pub fn flush(&self) {
        let deadline = Instant::now() + FLUSH_WAIT;
        while self.room.available_permits() < self.capacity && Instant::now() < deadline {
            std::thread::sleep(Duration::from_millis(2));
        }
    }
}

/// tracing hands over one whole line with each call.
impl Write for &Output {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        self.push(line.into());
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::io::Read;

    use super::*;

    #[test]
    fn a_full_pipe_drops_and_counts_lines_and_strangers_leave_room() {
        let (mut reader, pipe) = io::pipe().unwrap();
        let dropped = Counter::default();
        let output = Output::spawn(pipe, 1 << 20, dropped.clone(), drop).unwrap();
        (0..2000).for_each(|_| output.push_if_roomy(vec![b'x'; 1024]));
        output.push(b"kept".into());
        drop(output);
        let mut written = String::new();
        reader.read_to_string(&mut written).unwrap();
        assert!(written.ends_with("kept") && dropped.get() > 1000);
        assert_eq!(written.len() as u64 / 1024 + dropped.get(), 2000);
    }
}
