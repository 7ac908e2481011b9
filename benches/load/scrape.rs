//! Scrapes the lab's many nodes as Prometheus does: at their own addresses, with a token, over HTTP/2.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::ensure;
use edgegate::internals::Caller;
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep_until, timeout};

use crate::support::http2::Http2;

const INTERVAL: Duration = Duration::from_secs(15);
const TIMEOUT: Duration = Duration::from_secs(10);
const KUBELET_PORT: u16 = 10351;

#[derive(clap::Args)]
pub(crate) struct Scrape {
    ca: PathBuf,
    token: PathBuf,
    nodes: u32,
    /// How many nodes' connections stay open. The rest are dialled for each scrape, to save descriptors
    kept: u32,
    rounds: u32,
    /// The address to dial from
    source: Option<Ipv4Addr>,
    /// Accept any certificate, as most scrapers of edges do
    #[arg(long)]
    verify_nothing: bool,
}

impl Scrape {
    /// Prints a line for each round.
    pub(crate) async fn run(self) -> anyhow::Result<()> {
        let mut any = Caller::new((Ipv4Addr::LOCALHOST, 0).into(), &std::fs::read_to_string(self.ca)?, None)?;
        if self.verify_nothing {
            any = any.verifying_nothing()?;
        }
        any.source = self.source;
        let bearer: Arc<str> = format!("Bearer {}", std::fs::read_to_string(self.token)?.trim()).into();
        let began = Instant::now();
        let (results, mut finished) = mpsc::channel(1024);
        for node in 0..self.nodes {
            let mut caller = any.clone();
            let bearer = bearer.clone();
            let results = results.clone();
            // As `many_nodes` numbers them.
            caller.gateway = ([172, 20, u8::try_from(node / 250)?, u8::try_from(node % 250 + 1)?], KUBELET_PORT).into();
            tokio::spawn(async move {
                let mut connection = None;
                for round in 0..self.rounds {
                    let due = began + INTERVAL * round + INTERVAL * node / self.nodes;
                    sleep_until(due).await;
                    let scraped = timeout(TIMEOUT, scrape(&caller, connection.take(), &bearer)).await;
                    let outcome = scraped.unwrap_or_else(|late| Err(late.into())).map(|used| {
                        connection = (node < self.kept).then_some(used);
                        due.elapsed()
                    });
                    results.send((round, outcome)).await.ok();
                }
            });
        }
        drop(results);
        let mut rounds = BTreeMap::<u32, Vec<_>>::new();
        while let Some((round, outcome)) = finished.recv().await {
            let outcomes = rounds.entry(round).or_default();
            outcomes.push(outcome);
            if outcomes.len() == self.nodes as usize {
                report(round, &std::mem::take(outcomes));
            }
        }
        Ok(())
    }
}

async fn scrape(caller: &Caller, kept: Option<Http2>, bearer: &str) -> anyhow::Result<Http2> {
    let connection = match kept.filter(|kept| !kept.connection.is_finished()) {
        Some(kept) => kept,
        None => Http2::connect(caller, &caller.gateway.ip().to_string()).await?,
    };
    let page = connection.get("/metrics/resource", &[("authorization", bearer), ("accept-encoding", "gzip")]).await?;
    ensure!(page.status == 200, "{}", page.text);
    Ok(connection)
}

fn report(round: u32, outcomes: &[anyhow::Result<Duration>]) {
    let errors: Vec<_> = outcomes.iter().filter_map(|outcome| outcome.as_ref().err()).collect();
    let slowest = outcomes.iter().flatten().max().unwrap_or(&Duration::ZERO).as_millis();
    let example = errors.first().map(|error| format!(", such as: {error:#}")).unwrap_or_default();
    println!("round {round}: slowest {slowest} ms, failed {}{example}", errors.len());
}
