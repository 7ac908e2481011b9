//! Key material that is replaced while the gateway runs.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use anyhow::Context;
use arc_swap::ArcSwapOption;
use tracing::{info, warn};

use crate::telemetry::Metrics;

/// Polling sees through the symlink swaps of a mounted Secret, and works on any file system.
const POLL: Duration = Duration::from_secs(2);

/// A value that readers get whole while it is replaced.
#[derive(Debug)]
pub struct Live<T> {
    current: ArcSwapOption<T>,
    generation: AtomicU64,
}

impl<T> Live<T> {
    /// Holds `initial`, or nothing yet.
    pub fn new(initial: Option<T>) -> Arc<Self> {
        Arc::new(Self { current: ArcSwapOption::from_pointee(initial), generation: AtomicU64::new(0) })
    }

    /// Returns the current value.
    pub fn get(&self) -> Option<Arc<T>> {
        self.current.load_full()
    }

    /// Returns a number that grows with each replacement.
    pub fn generation(&self) -> u64 {
        self.generation.load(Ordering::Acquire)
    }

    /// Takes the value if it loaded, and else keeps the old one and says so.
    pub fn offer(&self, loaded: anyhow::Result<T>, source: &str, metrics: &Metrics) {
        Metrics::count_result(&metrics.reloads, &loaded);
        match loaded {
            Ok(value) => {
                self.current.store(Some(Arc::new(value)));
                self.generation.fetch_add(1, Ordering::Release);
                info!("loaded {source}");
            }
            Err(error) if self.get().is_some() => warn!("{source}: {error:#}; the previous one stays in force"),
            Err(error) => warn!("{source}: {error:#}"),
        }
    }
}

type Parse<T, const FILES: usize> = fn(&[Vec<u8>; FILES]) -> anyhow::Result<T>;

/// A value parsed from files that only make sense together, such as a certificate and its key.
pub(crate) struct FileWatch<T, const FILES: usize> {
    pub live: Arc<Live<T>>,
    files: [(&'static str, PathBuf); FILES],
    parse: Parse<T, FILES>,
    seen: Option<[Vec<u8>; FILES]>,
}

impl<T: Send + Sync + 'static, const FILES: usize> FileWatch<T, FILES> {
    /// Reads the files for the first time. Each path comes with the setting that names it.
    pub(crate) fn load(files: [(&'static str, &Path); FILES], parse: Parse<T, FILES>) -> anyhow::Result<Self> {
        let files = files.map(|(setting, path)| (setting, path.to_owned()));
        let contents = read(&files)?;
        let value = parse(&contents).with_context(|| name(&files))?;
        Ok(Self { live: Live::new(Some(value)), files, parse, seen: Some(contents) })
    }

    /// Reads the files again whenever they change, and keeps the last good value.
    pub(crate) async fn follow(mut self, metrics: Arc<Metrics>) {
        loop {
            tokio::time::sleep(POLL).await;
            let files = self.files.clone();
            let Ok(contents) = tokio::task::spawn_blocking(move || read(&files)).await else { return };
            if contents.as_ref().ok() != self.seen.as_ref() {
                self.seen = contents.as_ref().ok().cloned();
                self.live.offer(contents.and_then(|contents| (self.parse)(&contents)), &name(&self.files), &metrics);
            }
        }
    }
}

fn read<const FILES: usize>(files: &[(&str, PathBuf); FILES]) -> anyhow::Result<[Vec<u8>; FILES]> {
    let mut contents = [const { Vec::new() }; FILES];
    for ((setting, path), content) in files.iter().zip(&mut contents) {
        *content = std::fs::read(path).with_context(|| {
            format!("cannot read {}; check {setting}, and that this user may read the file", path.display())
        })?;
    }
    Ok(contents)
}

fn name(files: &[(&str, PathBuf)]) -> String {
    files.iter().map(|(setting, path)| format!("{setting} {}", path.display())).collect::<Vec<_>>().join(" and ")
}
