//! The rules as one nftables table, replaced in one transaction.

use std::collections::BTreeSet;
use std::net::SocketAddr;

use super::program::run;
use crate::relay::capture::chains::{Action, Chain, Hook, Match, Rule, rules_of};
use crate::relay::capture::rules::{Difference, Family, Ruleset};

pub(super) const NAME: &str = "edgegate";
const TABLE: &str = "inet edgegate";

pub(super) async fn probe() -> anyhow::Result<()> {
    let empty = Ruleset { port: 1, ..Ruleset::default() };
    run("nft", &["--check", "--file", "-"], &render(&empty)).await.map(drop)
}

pub(super) async fn apply(rules: &Ruleset) -> anyhow::Result<()> {
    write(&render(rules)).await
}

pub(super) async fn amend(difference: &Difference) -> anyhow::Result<()> {
    let line =
        |verb, target| format!("{verb} element {TABLE} edges{} {{ {} }}\n", Family::of(target) as u8, element(target));
    // Adding first makes the deletion succeed when another relay has done it already.
    let added = difference.added.iter().chain(&difference.removed).map(|target| line("add", target));
    let script: String = added.chain(difference.removed.iter().map(|target| line("delete", target))).collect();
    write(&script).await
}

/// Older kernels do not extend an element that is added again, so the set is emptied first.
pub(super) async fn renew(rules: &Ruleset) -> anyhow::Result<()> {
    write(&format!("flush set {TABLE} lease\n{}\n", lease(rules))).await
}

pub(super) async fn is_intact(rules: &Ruleset) -> bool {
    let count: usize = Family::BOTH.iter().map(|family| rules_of(rules, *family).len()).sum();
    let listing = run("nft", &["--terse", &format!("list table {TABLE}")], "").await;
    let mut intact =
        listing.is_ok_and(|listing| listing.matches(&rules.stamp()).count() == count && !listing.contains("dormant"));
    let samples = Family::BOTH.into_iter().filter_map(|family| {
        rules.targets(family).next().map(|sample| format!("edges{} {{ {} }}", family as u8, element(sample)))
    });
    for sample in samples.chain(["lease { tcp }".into()]) {
        intact = intact && run("nft", &[&format!("get element {TABLE} {sample}")], "").await.is_ok();
    }
    intact
}

pub(super) async fn remove() -> anyhow::Result<()> {
    write(&deletion()).await
}

async fn write(script: &str) -> anyhow::Result<()> {
    run("nft", &["--file", "-"], script).await.map(drop)
}

/// Adding first makes the deletion succeed when there is no table.
fn deletion() -> String {
    format!("add table {TABLE}\ndelete table {TABLE}\n")
}

fn element(target: &SocketAddr) -> String {
    format!("{} . {}", target.ip(), target.port())
}

/// The lease is a set that holds the protocol `tcp` until the kernel's timer removes it.
fn lease(rules: &Ruleset) -> String {
    format!("add element {TABLE} lease {{ tcp timeout {}s }}", rules.lease.as_secs())
}

fn render(ruleset: &Ruleset) -> String {
    // Sets are declared with `typeof`. A plain `type`, as nft 1.1.2 and later store it, crashes any older nft on
    // the host, such as kube-proxy's.
    let mut lines = vec![
        format!("{}add table {TABLE}", deletion()),
        format!("add set {TABLE} lease {{ typeof meta l4proto; flags dynamic, timeout; }}"),
        lease(ruleset),
    ];
    let rules = Family::BOTH.map(|family| (family, rules_of(ruleset, family)));
    let chains: BTreeSet<_> = rules.iter().flat_map(|(_, rules)| rules).flat_map(Rule::chains).collect();
    lines.extend(chains.into_iter().map(declaration));
    let stamp = ruleset.stamp();
    for (family, rules) in rules {
        let set = format!("edges{}", family as u8);
        lines.push(format!("add set {TABLE} {set} {{ typeof {} daddr . tcp dport; }}", protocol(family)));
        let elements: Vec<_> = ruleset.targets(family).map(element).collect();
        if !elements.is_empty() {
            lines.push(format!("add element {TABLE} {set} {{ {} }}", elements.join(", ")));
        }
        lines.extend(rules.iter().map(|rule| format!("{} comment \"{stamp}\"", render_rule(rule, family, ruleset))));
    }
    lines.join("\n") + "\n"
}

/// Each hook comes just before iptables' own, where kube-proxy's and KubeEdge's rules are.
fn declaration(chain: Chain) -> String {
    let hook = chain.hook().map(|Hook { table, point }| {
        let priority = match (table, point) {
            ("filter", _) => -10,
            (_, "postrouting") => 90,
            _ => -110,
        };
        format!("{{ type {table} hook {point} priority {priority}; }}")
    });
    format!("add chain {TABLE} {} {}", chain.name(), hook.unwrap_or_default())
}

fn protocol(family: Family) -> &'static str {
    match family {
        Family::V4 => "ip",
        Family::V6 => "ip6",
    }
}

fn render_rule(rule: &Rule, family: Family, ruleset: &Ruleset) -> String {
    let ip = protocol(family);
    let matches = rule.matches.iter().map(|condition| match condition {
        Match::To(range) => format!("{ip} daddr {range}"),
        Match::ToPort(port) => format!("tcp dport {port}"),
        Match::ToThisHost => "fib daddr type local".into(),
        Match::ToTarget => format!("{ip} daddr . tcp dport @edges{}", family as u8),
        Match::From(address) => format!("{ip} saddr {} tcp sport {}", address.ip(), address.port()),
        Match::IsReply => "ct direction reply".into(),
        Match::IsNoReset => "tcp flags & rst == 0".into(),
        Match::IsTranslated => "ct status dnat".into(),
        Match::OneIn(count) => format!("numgen random mod {count} == 0"),
        Match::IsLeased => "meta l4proto @lease".into(),
    });
    let action = match rule.action {
        Action::Redirect(port) => format!("redirect to :{port}"),
        Action::Translate(address) => format!("dnat {ip} to {address}"),
        Action::Masquerade => "masquerade".into(),
        // After the look-up in the lease, nft no longer knows that the protocol is TCP.
        Action::Reset => "meta l4proto tcp reject with tcp reset".into(),
        Action::Jump(chain) => format!("jump {}", chain.name()),
        Action::Return => "return".into(),
        Action::RenewLease => format!("update @lease {{ meta l4proto timeout {}s }}", ruleset.lease.as_secs()),
    };
    let words: Vec<_> = matches.chain([action]).collect();
    format!(
        "add rule {TABLE} {} meta nfproto ipv{} meta l4proto tcp {}",
        rule.chain.name(),
        family as u8,
        words.join(" ")
    )
}
