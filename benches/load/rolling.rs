//! One replica's part in a rolling restart: each stops in order and starts again, once the one before has its edges back.

use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use edgegate::internals::{Caller, Dial, Edge};
use rustix::process::Signal;
use serde_json::{Value, json};
use tokio::task::JoinSet;
use tokio::time::{interval, sleep, timeout};
use tokio_util::sync::CancellationToken;

use crate::fleet::name;
use crate::measure::{Latencies, round};
use crate::step::keep_step;
use crate::support::Gateway;

const REQUEST_EVERY: Duration = Duration::from_millis(100);
/// What the API server allows a handshake, and Prometheus a scrape.
const REQUEST_PATIENCE: Duration = Duration::from_secs(10);
const RESTART_PATIENCE: Duration = Duration::from_mins(3);

/// `nodes` are this replica's, which is number `share` of `replicas`.
pub(crate) async fn run(
    mut gateway: Gateway,
    edges: &[Edge],
    nodes: Range<usize>,
    (share, replicas): (usize, usize),
) -> anyhow::Result<(Value, Gateway)> {
    let over = CancellationToken::new();
    let _end_on_error = over.clone().drop_guard();
    let asking = ask_until(gateway.caller(), nodes, over.clone());
    // On a runtime of its own, or it would measure this process's queue of handshakes.
    let requests = tokio::task::spawn_blocking(|| {
        anyhow::Ok(tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(asking))
    });
    let back = || edges.iter().filter(|edge| edge.observed.connected.load(Relaxed)).count();
    let mut took = Duration::ZERO;
    for turn in 0..replicas {
        if turn == share {
            let began = Instant::now();
            gateway.signal(Signal::TERM);
            gateway.exited().await;
            gateway = gateway.restart().await;
            while back() < edges.len() && began.elapsed() < RESTART_PATIENCE {
                sleep(Duration::from_millis(100)).await;
            }
            took = began.elapsed();
        }
        keep_step().await?;
    }
    over.cancel();
    let report =
        json!({ "edgesBack": back(), "seconds": round(took.as_secs_f64()), "requests": requests.await??.report() });
    Ok((report, gateway))
}

/// Reads a log from a random node at a steady rate, whether or not the last read has ended.
async fn ask_until(caller: Caller, nodes: Range<usize>, over: CancellationToken) -> Latencies {
    let mut requests = JoinSet::new();
    let mut ticks = interval(REQUEST_EVERY);
    while let Some(due) = over.run_until_cancelled(ticks.tick()).await {
        let (caller, node) = (caller.clone(), name(fastrand::usize(nodes.clone())));
        requests.spawn(async move {
            let page =
                timeout(REQUEST_PATIENCE, caller.get(Dial::Host(&node), "/containerLogs/default/web/main")).await;
            matches!(page, Ok(Ok(page)) if page.text == format!("hello from {node}\n")).then(|| due.elapsed())
        });
    }
    let outcomes = requests.join_all().await;
    let errors = outcomes.iter().filter(|outcome| outcome.is_none()).count() as u64;
    Latencies { samples: outcomes.into_iter().flatten().collect(), errors }
}
