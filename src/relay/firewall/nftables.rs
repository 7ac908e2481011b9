//! The rules as one nftables table, replaced in one transaction.

use std::collections::BTreeSet;
use std::net::SocketAddr;

use serde_json::Value;

use super::choice::HostRules;
use crate::local::run_program as run;
use crate::relay::capture::chains::{Action, Chain, Hook, Match, Rule, rules_of, stamp_of};
use crate::relay::capture::rules::{Difference, Family, Ruleset};

pub(super) const NAME: &str = "edgegate";
const TABLE: &str = "inet edgegate";

/// The kernel checks the rules, and keeps none of them.
pub(super) async fn probe(sample: &Ruleset) -> anyhow::Result<()> {
    run("nft", &["--check", "--file", "-"], &render(sample)).await.map(drop)
}

/// Finds out what others on this host use nftables for.
pub(super) async fn host_rules() -> HostRules {
    let listing = run("nft", &["--json", "list chains"], "").await.unwrap_or_default();
    let listing: Value = serde_json::from_str(&listing).unwrap_or_default();
    let text = |entry: &Value, key| entry.get("chain").and_then(|it| it.get(key)?.as_str()).map(String::from);
    let mut found = HostRules::default();
    for entry in listing.get("nftables").and_then(Value::as_array).into_iter().flatten() {
        let [table, name, kind] = ["table", "name", "type"].map(|key| text(entry, key).unwrap_or_default());
        found.has_nat |= kind == "nat" && table != NAME;
        found.has_kubernetes |= table == "kube-proxy" || name.starts_with("KUBE-");
    }
    found
}

pub(super) async fn apply(rules: &Ruleset) -> anyhow::Result<()> {
    write(&render(rules)).await
}

/// Replaces the table with one that has only the chains that iptables cannot write.
pub(super) async fn apply_disguise(rules: &Ruleset) -> anyhow::Result<()> {
    let lines = render_chains(rules, Chain::disguises);
    match lines.is_empty() {
        true => remove().await,
        false => write(&format!("{}add table {TABLE}\n{}\n", deletion(), lines.join("\n"))).await,
    }
}

pub(super) async fn has_guard() -> bool {
    run("nft", &[&format!("list chain {TABLE} {}", Chain::Guard.name())], "").await.is_ok()
}

pub(super) async fn amend(difference: &Difference) -> anyhow::Result<()> {
    let line =
        |verb, target| format!("{verb} element {TABLE} edges{} {{ {} }}\n", Family::of(target) as u8, element(target));
    // Adding first makes the deletion succeed when another relay has done it already.
    let added = difference.added.iter().chain(&difference.removed).map(|target| line("add", target));
    let script: String = added.chain(difference.removed.iter().map(|target| line("delete", target))).collect();
    write(&script).await
}

pub(super) async fn is_intact(rules: &Ruleset) -> bool {
    let count: usize = Family::BOTH.iter().map(|family| rules_of(rules, *family).len()).sum();
    let listing = run("nft", &["--terse", &format!("list table {TABLE}")], "").await;
    let mut intact =
        listing.is_ok_and(|listing| listing.matches(&stamp_of(rules)).count() == count && !listing.contains("dormant"));
    let samples = Family::BOTH.into_iter().filter_map(|family| {
        rules.targets(family).next().map(|sample| format!("edges{} {{ {} }}", family as u8, element(sample)))
    });
    for sample in samples {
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

fn render(ruleset: &Ruleset) -> String {
    let mut lines = vec![format!("{}add table {TABLE}", deletion())];
    for family in Family::BOTH {
        let set = format!("edges{}", family as u8);
        // A set that is declared with a plain `type`, as nft 1.1.2 and later store it, crashes any older nft on the
        // host, such as kube-proxy's.
        lines.push(format!("add set {TABLE} {set} {{ typeof {} daddr . tcp dport; }}", protocol(family)));
        let elements: Vec<_> = ruleset.targets(family).map(element).collect();
        if !elements.is_empty() {
            lines.push(format!("add element {TABLE} {set} {{ {} }}", elements.join(", ")));
        }
    }
    lines.extend(render_chains(ruleset, |_| true));
    lines.join("\n") + "\n"
}

fn render_chains(ruleset: &Ruleset, is_wanted: fn(Chain) -> bool) -> Vec<String> {
    let in_family = |family| rules_of(ruleset, family).into_iter().map(move |rule| (family, rule));
    let rules: Vec<_> =
        Family::BOTH.into_iter().flat_map(in_family).filter(|(_, rule)| is_wanted(rule.chain)).collect();
    let chains: BTreeSet<_> = rules.iter().flat_map(|(_, rule)| rule.chains()).collect();
    let stamp = stamp_of(ruleset);
    let lines = rules.iter().map(|(family, rule)| format!("{} comment \"{stamp}\"", render_rule(rule, *family)));
    chains.into_iter().map(declaration).chain(lines).collect()
}

/// Each hook comes just before iptables' own, where kube-proxy's and KubeEdge's rules are.
fn declaration(chain: Chain) -> String {
    let hook = chain.hook().map(|Hook { table, point }| {
        let (kind, priority) = match table {
            // After every firewall, and before the kernel's own translation on input.
            _ if chain == Chain::Reveal => ("filter", 90),
            "mangle" => ("filter", -160),
            "nat" => ("nat", -110),
            _ => ("filter", -10),
        };
        format!("{{ type {kind} hook {point} priority {priority}; }}")
    });
    format!("add chain {TABLE} {} {}", chain.name(), hook.unwrap_or_default())
}

fn protocol(family: Family) -> &'static str {
    match family {
        Family::V4 => "ip",
        Family::V6 => "ip6",
    }
}

fn render_rule(rule: &Rule, family: Family) -> String {
    let ip = protocol(family);
    let matches = rule.matches.iter().map(|condition| match condition {
        Match::To(range) => format!("{ip} daddr {range}"),
        Match::ToPort(port) => format!("tcp dport {port}"),
        Match::ToThisHost => "fib daddr type local".into(),
        Match::ToTarget => format!("{ip} daddr . tcp dport @edges{}", family as u8),
        Match::From(range) => format!("{ip} saddr {range}"),
        Match::FromPort(port) => format!("tcp sport {port}"),
        Match::WasTo(address) => format!("ct original {ip} daddr {address}"),
        Match::WasToPort(port) => format!("ct original proto-dst {port}"),
        Match::WasToTarget => format!("ct original {ip} daddr . ct original proto-dst @edges{}", family as u8),
        Match::GoesToPort(port) => format!("ct reply proto-src {port}"),
        Match::IsSyn => "tcp flags & (syn | ack) == syn".into(),
        Match::IsNoSyn => "tcp flags & (syn | ack) != syn".into(),
        Match::IsReply => "ct direction reply".into(),
        Match::IsTranslated => "ct status dnat".into(),
        Match::IsUntranslated => "ct status & dnat == 0".into(),
        Match::IsFromBridge => "meta iifkind \"bridge\"".into(),
        // nftables' `tproxy` leaves any other socket's packets alone by itself.
        Match::HasSocket | Match::IsRelays => "socket transparent 1".into(),
    });
    let action = match rule.action {
        Action::Redirect(port) => format!("redirect to :{port}"),
        Action::Translate(address) => format!("dnat {ip} to {address}"),
        Action::TranslatePort(port) => format!("dnat to :{port}"),
        Action::Divert(port) => format!("tproxy {ip} to {}", SocketAddr::new(family.loopback(), port)),
        Action::SetPort(port) => format!("tcp dport set {port}"),
        Action::Reset => "reject with tcp reset".into(),
        Action::Jump(chain) => format!("jump {}", chain.name()),
        Action::Return => "return".into(),
    };
    let words: Vec<_> = matches.chain([action]).collect();
    format!(
        "add rule {TABLE} {} meta nfproto ipv{} meta l4proto tcp {}",
        rule.chain.name(),
        family as u8,
        words.join(" ")
    )
}
