//! The rules as one nftables table, replaced in one transaction.

use std::net::SocketAddr;

use super::nft_events::NftEvents;
use super::program::run;
use super::rules::{Difference, Family, Ruleset};

const NAME: &str = "edgegate";
const TABLE: &str = "inet edgegate";
/// Ahead of iptables' NAT at -100, where KubeEdge's chain is.
const PRIORITY: i32 = -110;
const RULES: usize = 4;

pub(super) async fn probe() -> anyhow::Result<()> {
    let empty = Ruleset { targets: [].into(), port: 1, host_addresses: Vec::new() };
    run("nft", &["--check", "--file", "-"], &render(&empty)).await.map(drop)
}

pub(super) async fn apply(rules: &Ruleset) -> anyhow::Result<()> {
    run("nft", &["--file", "-"], &render(rules)).await.map(drop)
}

pub(super) async fn amend(difference: &Difference) -> anyhow::Result<()> {
    let line =
        |verb, target| format!("{verb} element {TABLE} edges{} {{ {} }}\n", Family::of(target) as u8, element(target));
    // Adding first makes the deletion succeed when another relay has done it already.
    let added = difference.added.iter().chain(&difference.removed).map(|target| line("add", target));
    let script: String = added.chain(difference.removed.iter().map(|target| line("delete", target))).collect();
    run("nft", &["--file", "-"], &script).await.map(drop)
}

pub(super) async fn is_intact(rules: &Ruleset, events: &NftEvents) -> bool {
    if !events.may_have_touched(NAME) {
        return true;
    }
    let listing = run("nft", &["--terse", &format!("list table {TABLE}")], "").await;
    let mut intact =
        listing.is_ok_and(|listing| listing.matches("@edges").count() == RULES && !listing.contains("dormant"));
    for family in Family::BOTH {
        if let Some(sample) = rules.targets(family).next().filter(|_| intact) {
            intact = run("nft", &[&format!("get element {TABLE} edges{} {{ {} }}", family as u8, element(sample))], "")
                .await
                .is_ok();
        }
    }
    intact
}

pub(super) async fn remove() -> anyhow::Result<()> {
    run("nft", &["--file", "-"], &deletion()).await.map(drop)
}

/// Adding first makes the deletion succeed when there is no table.
fn deletion() -> String {
    format!("add table {TABLE}\ndelete table {TABLE}\n")
}

fn element(target: &SocketAddr) -> String {
    format!("{} . {}", target.ip(), target.port())
}

fn render(rules: &Ruleset) -> String {
    let mut lines = vec![format!("{}add table {TABLE}", deletion())];
    for hook in ["output", "prerouting"] {
        lines.push(format!("add chain {TABLE} {hook} {{ type nat hook {hook} priority {PRIORITY}; }}"));
    }
    for (family, ip) in Family::BOTH.into_iter().zip(["ip", "ip6"]) {
        let set = format!("edges{}", family as u8);
        lines.push(format!("add set {TABLE} {set} {{ type ipv{}_addr . inet_service; }}", family as u8));
        let elements: Vec<_> = rules.targets(family).map(element).collect();
        if !elements.is_empty() {
            lines.push(format!("add element {TABLE} {set} {{ {} }}", elements.join(", ")));
        }
        let redirect = format!("redirect to :{}", rules.port);
        let for_pods = rules.for_pods(family).map_or_else(|| redirect.clone(), |relay| format!("dnat {ip} to {relay}"));
        for (hook, action) in [("output", redirect), ("prerouting", for_pods)] {
            lines.push(format!("add rule {TABLE} {hook} {ip} daddr . tcp dport @{set} {action}"));
        }
    }
    lines.join("\n") + "\n"
}
