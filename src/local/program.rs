//! Running another program.

use std::io::ErrorKind;
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, anyhow, ensure};
use tokio::io::AsyncWriteExt;
use tokio::process::Command;

use crate::telemetry::printable;

/// Mostly for waiting on the xtables lock.
const TIMEOUT: Duration = Duration::from_secs(15);

/// Returns what it printed.
pub(crate) async fn run(program: &str, arguments: &[&str], input: &str) -> anyhow::Result<String> {
    let mut command = Command::new(program);
    command.args(arguments).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).kill_on_drop(true);
    let mut child = command.spawn().map_err(|error| match error.kind() {
        ErrorKind::NotFound => anyhow!("`{program}` is not installed"),
        _ => anyhow!("cannot run `{program}`: {error}"),
    })?;
    let mut stdin = child.stdin.take().context("no stdin")?;
    // If it exits without reading, its own message says more than a broken pipe.
    let feeding = async move { stdin.write_all(input.as_bytes()).await.ok() };
    let running = async { tokio::join!(child.wait_with_output(), feeding).0 };
    let output =
        tokio::time::timeout(TIMEOUT, running).await.with_context(|| format!("`{program}` did not finish"))??;
    ensure!(
        output.status.success(),
        "`{program}` failed ({}): {}",
        output.status,
        printable(String::from_utf8_lossy(&output.stderr).trim())
    );
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}
