//! The few commands that a simulated container runs, as busybox would.

use std::fmt::Write as _;
use std::ops::RangeInclusive;
use std::time::Duration;

use aws_lc_rs::digest;
use bytes::Bytes;
use tokio::sync::mpsc::{Receiver, Sender};

/// The runtime copies output in pieces of this size.
const OUTPUT_PIECE: usize = 32 << 10;

/// What `seq FIRST LAST` prints.
pub(crate) fn sequence(numbers: RangeInclusive<u64>) -> String {
    numbers.fold(String::new(), |mut text, number| {
        writeln!(text, "{number}").ok();
        text
    })
}

/// Returns the exit code.
pub(crate) async fn run(
    node: &str,
    command: &[&str],
    mut stdin: Receiver<Bytes>,
    stdout: Sender<Bytes>,
) -> anyhow::Result<u8> {
    match command {
        ["echo", words @ ..] => stdout.send(format!("{}\n", words.join(" ")).into()).await?,
        ["hostname"] => stdout.send(format!("{node}\n").into()).await?,
        ["sleep", seconds] => tokio::time::sleep(Duration::try_from_secs_f64(seconds.parse()?)?).await,
        ["sh", "-c", script] if let Some(code) = script.strip_prefix("exit ") => return Ok(code.parse()?),
        ["sh", "-c", script]
            if let Some(seconds) = script.strip_prefix("sleep ").and_then(|it| it.strip_suffix("; cat")) =>
        {
            tokio::time::sleep(Duration::from_secs(seconds.parse()?)).await;
            return Box::pin(run(node, &["cat"], stdin, stdout)).await;
        }
        ["sh", "-c", script] if script.starts_with("tar cf") => {
            stdout.send("the start of an archive".into()).await?;
            std::future::pending::<()>().await;
        }
        ["seq", last] => {
            let last: u64 = last.parse()?;
            for first in (1..=last).step_by(OUTPUT_PIECE / 10) {
                stdout.send(sequence(first..=last.min(first + OUTPUT_PIECE as u64 / 10 - 1)).into()).await?;
            }
        }
        ["cat"] => {
            while let Some(bytes) = stdin.recv().await {
                stdout.send(bytes).await?;
            }
        }
        ["head", "-c", count] => {
            let mut left: usize = count.parse()?;
            while left > 0
                && let Some(mut bytes) = stdin.recv().await
            {
                bytes.truncate(left);
                left -= bytes.len();
                stdout.send(bytes).await?;
            }
        }
        ["sha256sum"] => {
            let mut sum = digest::Context::new(&digest::SHA256);
            while let Some(bytes) = stdin.recv().await {
                sum.update(&bytes);
            }
            let hex: Vec<_> = sum.finish().as_ref().iter().map(|byte| format!("{byte:02x}")).collect();
            stdout.send(format!("{}  -\n", hex.concat()).into()).await?;
        }
        _ => return Ok(127),
    }
    Ok(0)
}
