//! The rules as iptables chains for each family, over an ipset that is swapped in whole.

use std::collections::BTreeSet;
use std::net::SocketAddr;

use anyhow::Context;

use super::program::run;
use crate::net::has_ipv6;
use crate::relay::capture::chains::{Action, Chain, Match, Rule, rules_of};
use crate::relay::capture::rules::{Difference, Family, Ruleset};

const TABLES: [&str; 2] = ["nat", "filter"];
const PREFIX: &str = "EDGEGATE-";
/// KubeEdge's and kube-proxy's chains, which would translate or accept a packet before ours saw it.
const RIVALS: [&str; 3] = ["-j TUNNEL-PORT", "-j KUBE-SERVICES", "-j KUBE-FORWARD"];
const MAX_ELEMENTS: u32 = 1 << 20;
/// The lease is the only entry in a list of the `recent` match. An empty mask makes every packet find that entry.
const LEASE_LIST: &str = "/proc/net/xt_recent/edgegate";

#[derive(Clone, Copy, PartialEq, Eq)]
pub(in crate::relay) enum Iptables {
    /// Whichever kind the command `iptables` is.
    Default,
    Legacy,
}

impl Iptables {
    pub(super) async fn probe(self) -> anyhow::Result<()> {
        self.listing(Family::V4, "nat").await?;
        run("ipset", &["list", "-name"], "").await.map(drop)
    }

    pub(super) async fn apply(self, rules: &Ruleset) -> anyhow::Result<()> {
        for family in Family::BOTH {
            if !is_needed(rules, family) {
                self.remove_family(family).await?;
                continue;
            }
            run("ipset", &["restore", "-exist"], &render_set(rules, family)).await?;
            for table in TABLES {
                self.replace_chains(family, table, Some(rules)).await?;
            }
        }
        Self::renew(rules).await
    }

    /// Fails for the first address of a family, whose set and chains do not exist yet.
    pub(super) async fn amend(difference: &Difference) -> anyhow::Result<()> {
        let line = |verb, target| format!("{verb} {} {}\n", set_name(Family::of(target)), element(target));
        let added = difference.added.iter().map(|target| line("add", target));
        let script: String = added.chain(difference.removed.iter().map(|target| line("del", target))).collect();
        run("ipset", &["restore", "-exist"], &script).await.map(drop)
    }

    pub(super) async fn renew(rules: &Ruleset) -> anyhow::Result<()> {
        for family in Family::BOTH.into_iter().filter(|family| is_needed(rules, *family)) {
            let written = tokio::fs::write(LEASE_LIST, format!("+{}\n", empty_mask(family))).await;
            written.with_context(|| format!("cannot write {LEASE_LIST}"))?;
        }
        Ok(())
    }

    pub(super) async fn is_intact(self, rules: &Ruleset) -> bool {
        let mut intact = true;
        for family in Family::BOTH.into_iter().filter(|family| is_needed(rules, *family)) {
            for table in TABLES {
                let wanted = rules_in(rules, family, table);
                intact &= wanted.is_empty()
                    || self.listing(family, table).await.is_ok_and(|listing| {
                        listing.matches(&rules.stamp()).count() == wanted.len()
                            && chains_of(&wanted).into_iter().filter_map(jump_to).all(|it| it.is_in_place(&listing))
                    });
            }
            if let Some(sample) = rules.targets(family).next() {
                intact &= run("ipset", &["test", &set_name(family), &element(sample)], "").await.is_ok();
            }
        }
        intact
    }

    pub(super) async fn remove(self) -> anyhow::Result<()> {
        self.remove_family(Family::V4).await.and(self.remove_family(Family::V6).await)
    }

    /// The set is made first and destroyed last, so without it there are no chains either.
    async fn remove_family(self, family: Family) -> anyhow::Result<()> {
        let set = set_name(family);
        if !run("ipset", &["list", "-name"], "").await?.lines().any(|name| name == set) {
            return Ok(());
        }
        for table in TABLES {
            self.replace_chains(family, table, None).await?;
        }
        run("ipset", &["destroy", &set], "").await.map(drop)
    }

    /// Without `--noflush`, everyone's rules would go.
    async fn replace_chains(self, family: Family, table: &str, rules: Option<&Ruleset>) -> anyhow::Result<()> {
        if rules.is_none() && !self.has_table(family, table).await {
            return Ok(());
        }
        let commands = render_chains(rules, family, table, &self.listing(family, table).await?);
        if !commands.is_empty() {
            let restore = format!("{}-restore", self.program(family));
            run(&restore, &["--noflush", "--wait"], &format!("*{table}\n{commands}COMMIT\n")).await?;
        }
        Ok(())
    }

    /// On some hosts the command `iptables` is the legacy one.
    pub(super) async fn is_the_same_as(self, other: Option<Self>) -> bool {
        match other {
            Some(other) if other != self => {
                run("iptables", &["--version"], "").await.is_ok_and(|version| !version.contains("nf_tables"))
            }
            other => other.is_some(),
        }
    }

    /// Listing a legacy table would create it, on a host that may not use legacy iptables at all.
    async fn has_table(self, family: Family, table: &str) -> bool {
        let names = format!("/proc/net/{}_tables_names", if family == Family::V4 { "ip" } else { "ip6" });
        self == Self::Default || tokio::fs::read_to_string(names).await.is_ok_and(|names| names.contains(table))
    }

    async fn listing(self, family: Family, table: &str) -> anyhow::Result<String> {
        run(&self.program(family), &["--wait", "-t", table, "-S"], "").await
    }

    pub(super) fn program(self, family: Family) -> String {
        let variant = if self == Self::Legacy { "-legacy" } else { "" };
        format!("{}tables{variant}", if family == Family::V4 { "ip" } else { "ip6" })
    }
}

/// A host without IPv6 has no working ip6tables. On any other, cloudStream listens on both families.
fn is_needed(rules: &Ruleset, family: Family) -> bool {
    family == Family::V4 || (has_ipv6() && (rules.steering.is_some() || rules.targets(family).next().is_some()))
}

fn set_name(family: Family) -> String {
    format!("edgegate{}", family as u8)
}

fn element(target: &SocketAddr) -> String {
    format!("{},tcp:{}", target.ip(), target.port())
}

fn empty_mask(family: Family) -> &'static str {
    if family == Family::V4 { "0.0.0.0" } else { "::" }
}

fn render_set(rules: &Ruleset, family: Family) -> String {
    let set = set_name(family);
    let kind =
        format!("hash:ip,port family {} maxelem {MAX_ELEMENTS}", if family == Family::V4 { "inet" } else { "inet6" });
    let additions: Vec<_> =
        rules.targets(family).map(|target| format!("add {set}-next {}\n", element(target))).collect();
    format!(
        "create {set} {kind}\ncreate {set}-next {kind}\nflush {set}-next\n{}swap {set}-next {set}\ndestroy {set}-next\n",
        additions.concat()
    )
}

fn rules_in(ruleset: &Ruleset, family: Family, table: &str) -> Vec<Rule> {
    rules_of(ruleset, family).into_iter().filter(|rule| rule.chain.table() == table).collect()
}

fn chains_of(rules: &[Rule]) -> BTreeSet<Chain> {
    rules.iter().flat_map(Rule::chains).collect()
}

fn chain_name(chain: Chain) -> String {
    format!("{PREFIX}{}", chain.name().to_uppercase())
}

/// The commands that turn our chains in `listing` into those of `ruleset`, or with `None` delete them.
fn render_chains(ruleset: Option<&Ruleset>, family: Family, table: &str, listing: &str) -> String {
    let rules = ruleset.map(|ruleset| rules_in(ruleset, family, table)).unwrap_or_default();
    let wanted: Vec<_> = chains_of(&rules).into_iter().map(chain_name).collect();
    let listed = listing.lines().filter_map(|line| line.strip_prefix("-N ")).map(String::from);
    let unwanted: Vec<_> = listed.filter(|name| name.starts_with(PREFIX) && !wanted.contains(name)).collect();
    let jumps = chains_of(&rules).into_iter().filter_map(jump_to);
    let misplaced: Vec<_> = jumps.filter(|jump| !jump.is_in_place(listing)).collect();

    // Declaring a chain creates or empties it.
    let mut lines: Vec<_> = wanted.iter().chain(&unwanted).map(|name| format!(":{name} - [0:0]")).collect();
    for rule in listing.lines().filter_map(|line| line.strip_prefix("-A ")).filter(|rule| !rule.starts_with(PREFIX)) {
        let leads_to_unwanted = unwanted.iter().any(|name| rule.ends_with(&format!(" -j {name}")));
        if leads_to_unwanted || misplaced.iter().any(|jump| jump.rule == rule) {
            lines.push(format!("-D {rule}"));
        }
    }
    lines.extend(misplaced.iter().map(|jump| format!("-I {}", jump.rule)));
    if let Some(ruleset) = ruleset {
        let stamp = ruleset.stamp();
        lines.extend(rules.iter().map(|rule| render_rule(rule, family, ruleset.lease.as_secs(), &stamp)));
    }
    lines.extend(unwanted.iter().map(|name| format!("-X {name}")));
    lines.into_iter().map(|line| line + "\n").collect()
}

fn render_rule(rule: &Rule, family: Family, lease_seconds: u64, stamp: &str) -> String {
    let lease = format!("-m recent --name edgegate --mask {}", empty_mask(family));
    let matches = rule.matches.iter().map(|condition| match condition {
        Match::To(range) => format!("-d {range}"),
        Match::ToPort(port) => format!("-m tcp --dport {port}"),
        Match::ToThisHost => "-m addrtype --dst-type LOCAL".into(),
        Match::ToTarget => format!("-m set --match-set {} dst,dst", set_name(family)),
        Match::From(address) => format!("-s {} -m tcp --sport {}", address.ip(), address.port()),
        Match::IsReply => "-m conntrack --ctdir REPLY".into(),
        Match::IsNoReset => "-m tcp --tcp-flags RST NONE".into(),
        Match::IsTranslated => "-m conntrack --ctstate DNAT".into(),
        Match::OneIn(count) => format!("-m statistic --mode nth --every {count} --packet 0"),
        Match::IsLeased => format!("{lease} --rcheck --seconds {lease_seconds}"),
    });
    let action = match rule.action {
        Action::Redirect(port) => format!("-j REDIRECT --to-ports {port}"),
        Action::Translate(address) => format!("-j DNAT --to-destination {address}"),
        Action::Masquerade => "-j MASQUERADE".into(),
        Action::Reset => "-j REJECT --reject-with tcp-reset".into(),
        Action::Jump(chain) => format!("-j {}", chain_name(chain)),
        Action::Return => "-j RETURN".into(),
        Action::RenewLease => format!("{lease} --set"),
    };
    let words: Vec<_> = matches.chain([format!("-m comment --comment {stamp}"), action]).collect();
    format!("-A {} -p tcp {}", chain_name(rule.chain), words.join(" "))
}

/// The rule in one of the kernel's own chains that leads to one of ours.
struct Jump {
    hook: String,
    rule: String,
}

fn jump_to(chain: Chain) -> Option<Jump> {
    let hook = chain.hook()?.point.to_uppercase();
    Some(Jump { rule: format!("{hook} -j {}", chain_name(chain)), hook })
}

impl Jump {
    /// It must exist exactly once, and come before the rivals'.
    fn is_in_place(&self, listing: &str) -> bool {
        let in_hook = format!("{} ", self.hook);
        let rules = listing.lines().filter_map(|line| line.strip_prefix("-A ")).filter(|it| it.starts_with(&in_hook));
        let mut jumps = rules.filter(|rule| *rule == self.rule || RIVALS.iter().any(|rival| rule.ends_with(rival)));
        jumps.next() == Some(&self.rule) && jumps.all(|rule| rule != self.rule)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_jump_that_is_doubled_or_behind_a_rivals_is_put_first_once() {
        let rules = Ruleset { port: 10007, ..Ruleset::default() };
        let ours = "-A OUTPUT -j EDGEGATE-OUTPUT\n";
        for theirs in ["-A OUTPUT -m comment --comment \"x\" -j TUNNEL-PORT\n", "-A OUTPUT -j KUBE-SERVICES\n"] {
            for (listing, deletions, insertions) in
                [([ours, theirs], 0, 0), ([theirs, ours], 1, 1), ([ours, ours], 2, 1), ([theirs, ""], 0, 1)]
            {
                let script = render_chains(Some(&rules), Family::V4, "nat", &listing.concat());
                assert_eq!(
                    (script.matches("-D OUTPUT").count(), script.matches("-I OUTPUT").count()),
                    (deletions, insertions)
                );
            }
        }
    }

    #[test]
    fn a_removal_deletes_our_chains_and_the_jumps_to_them_and_nothing_else() {
        let listing = "-N EDGEGATE-GUARD\n-N EDGEGATE-INCOMING\n-N OTHER\n-A INPUT -j EDGEGATE-INCOMING\n\
            -A INPUT -j OTHER\n-A EDGEGATE-INCOMING -j EDGEGATE-GUARD\n";
        assert_eq!(
            render_chains(None, Family::V4, "filter", listing),
            ":EDGEGATE-GUARD - [0:0]\n:EDGEGATE-INCOMING - [0:0]\n-D INPUT -j EDGEGATE-INCOMING\n\
             -X EDGEGATE-GUARD\n-X EDGEGATE-INCOMING\n"
        );
    }
}
