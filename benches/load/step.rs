//! How the drivers of several replicas keep in step: each says that it waits, and their parent lets all go on.

use anyhow::ensure;

/// The line that a driver prints when it waits.
pub(crate) const WAITING: &str = "waiting";

/// In a driver, waits until all the others have come as far.
pub(crate) async fn keep_step() -> anyhow::Result<()> {
    println!("{WAITING}");
    let read = tokio::task::spawn_blocking(|| std::io::stdin().read_line(&mut String::new())).await??;
    ensure!(read > 0, "another driver failed");
    Ok(())
}
