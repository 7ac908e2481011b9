//! Logs over both HTTP versions and execs over both protocols, which start, finish and are cancelled
//! while edges reconnect and certificates renew.

use std::cell::{Cell, RefCell};
use std::time::{Duration, Instant};

use anyhow::ensure;
use edgegate::internals::{Caller, Dial, Protocol};
use futures::future::join_all;
use serde_json::{Value, json};
use tokio::time::{sleep, sleep_until, timeout};

use crate::fleet::{echo, name, setup};
use crate::measure::{Process, progress};
use crate::support::http2::Http2;
use crate::support::kubelet::commands::sequence;
use crate::support::{Gateway, eventually};

const EDGES: usize = 20;
const WORKERS: u32 = 16;
const SAMPLES: u32 = 20;
/// What the allocator may hold on to, between the second quarter of the run and the last.
const MEMORY_SLACK_KIB: u64 = 8 << 10;

#[derive(clap::Args)]
pub(crate) struct Soak {
    #[arg(long, default_value_t = 1800)]
    seconds: u64,
    /// Spread evenly over that time
    #[arg(long, default_value_t = 100_000)]
    streams: u32,
}

impl Soak {
    pub(crate) async fn run(self) -> anyhow::Result<Value> {
        let mut setup = setup(EDGES)?;
        setup.settings["issuer"]["lifetime"] = "12s".into();
        setup.settings["limits"]["streamBuffer"] = "16KiB".into();
        let gateway = Gateway::start(setup).await;
        let edges = RefCell::new(join_all((0..EDGES).map(async |index| gateway.edge(&name(index)).await)).await);
        let idle_descriptors = gateway.descriptors();
        let caller = gateway.caller();
        let duration = Duration::from_secs(self.seconds);
        let began = tokio::time::Instant::now();
        let bar = progress("Soaking", self.streams as usize);
        let failures = RefCell::new(Vec::new());
        let interrupted = Cell::new(0);
        let unplugged = RefCell::new([None::<Instant>; EDGES]);

        let work = join_all((0..WORKERS).map(async |worker| {
            for number in (worker..self.streams).step_by(WORKERS as usize) {
                sleep_until(began + duration * number / self.streams).await;
                let node = fastrand::usize(..EDGES);
                let started = Instant::now();
                match timeout(Duration::from_mins(1), one_stream(&caller, node)).await {
                    Ok(Ok(())) => {}
                    Ok(Err(_)) if unplugged.borrow()[node].is_some_and(|back| back > started) => {
                        interrupted.set(interrupted.get() + 1)
                    }
                    failure => failures.borrow_mut().push(format!("stream {number}: {failure:?}")),
                }
                bar.inc(1);
            }
        }));
        let churn = async {
            loop {
                sleep(Duration::from_millis(500)).await;
                let node = fastrand::usize(..EDGES);
                unplugged.borrow_mut()[node] = Some(Instant::now() + Duration::from_hours(1));
                let old = edges.borrow_mut().remove(node);
                failures.borrow_mut().append(&mut old.observed.violations.lock());
                drop(old);
                let new = gateway.edge(&name(node)).await;
                edges.borrow_mut().insert(node, new);
                unplugged.borrow_mut()[node] = Some(Instant::now());
            }
        };
        let sample = async |number| {
            sleep_until(began + duration * number / SAMPLES).await;
            (Process(gateway.pid()).memory_kib(), gateway.descriptors())
        };
        let measured = async { tokio::join!(work, join_all((1..=SAMPLES).map(sample))).1 };
        let (memory, descriptors): (Vec<_>, Vec<_>) =
            tokio::select! { samples = measured => samples, () = churn => unreachable!() }.into_iter().unzip();

        gateway.metric_becomes("streams ", |open| open == 0).await;
        gateway.metric_becomes("spool_bytes ", |bytes| bytes == 0).await;
        eventually("descriptors to return to idle", async || (gateway.descriptors() <= idle_descriptors).then_some(()))
            .await;
        let mut failures = failures.take();
        failures.extend(edges.borrow().iter().flat_map(|edge| edge.observed.violations.lock().clone()));
        let quarters: Vec<_> = memory.chunks(SAMPLES as usize / 4).filter_map(|quarter| quarter.iter().min()).collect();
        if *quarters[3] > quarters[1] + MEMORY_SLACK_KIB {
            failures.push(format!("memory grew: {quarters:?} KiB"));
        }
        failures.truncate(20);
        Ok(json!({
            "seconds": began.elapsed().as_secs(),
            "streams": self.streams,
            "interruptedByAReconnect": interrupted.get(),
            "reconnects": gateway.metric("tunnel_events_total{event=\"lost\"}").await,
            "certificatesIssued": gateway.metric("issuances_total").await,
            "memoryKiB": format!("{memory:?}"),
            "descriptors": format!("{descriptors:?}"),
            "failures": failures,
        }))
    }
}

/// An error may be a reconnect's doing. A wrong byte or a short success never is, and panics.
async fn one_stream(caller: &Caller, node: usize) -> anyhow::Result<()> {
    let (host, connect) = (name(node), async |host| caller.connect(Dial::Host(host)).await);
    let protocol = [Protocol::Spdy, Protocol::WebSocket][fastrand::usize(..2)];
    let lines = if fastrand::u8(..100) == 0 { 300_000 } else { fastrand::u64(1..5000) };
    let kind = fastrand::u8(..4);
    let running = async {
        match kind {
            0 | 1 => {
                let path = format!("/containerLogs/default/seq-{lines}/main");
                let page = match kind {
                    0 => connect(&host).await?.get(&path, &[]).await?,
                    _ => Http2::connect(caller, &host).await?.get(&path, &[]).await?,
                };
                ensure!(page.status == 200, "{}", page.text);
                assert!(page.text == sequence(1..=lines), "a wrong or short log");
            }
            2 => {
                let exec = connect(&host).await?.exec(protocol, "web", &["seq", &lines.to_string()]).await?;
                sleep(Duration::from_millis(fastrand::u64(..20))).await;
                let outcome = exec.finish().await?;
                let expected = sequence(1..=lines);
                assert!(expected.as_bytes().starts_with(&outcome.stdout), "a wrong byte");
                assert!(outcome.exit.is_err() || outcome.stdout.len() == expected.len(), "a short success");
                outcome.exit.map_err(anyhow::Error::msg)?;
            }
            _ => {
                let mut exec = connect(&host).await?.exec(protocol, "web", &["cat"]).await?;
                for _ in 0..fastrand::u8(1..20) {
                    echo(&mut exec, fastrand::usize(1..3000)).await?;
                }
            }
        }
        Ok(())
    };
    match fastrand::u8(..5) {
        0 => timeout(Duration::from_micros(fastrand::u64(..5000)), running).await.unwrap_or(Ok(())),
        _ => running.await,
    }
}
