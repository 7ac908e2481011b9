//! The rules as iptables chains for each family, over an ipset that is swapped in whole.

use std::collections::BTreeSet;
use std::net::SocketAddr;

use super::choice::HostRules;
use crate::local::run_program as run;
use crate::net::has_ipv6;
use crate::relay::capture::chains::{Action, Chain, Match, Rule, rules_of, stamp_of};
use crate::relay::capture::rules::{Difference, Family, Ruleset};

/// In the order of writing. A connection is translated only once it would be diverted too.
const TABLES: [&str; 3] = ["mangle", "nat", "filter"];
const PREFIX: &str = "EDGEGATE-";
/// KubeEdge's and kube-proxy's chains, which would translate or accept a packet before ours saw it.
const RIVALS: [&str; 3] = ["-j TUNNEL-PORT", "-j KUBE-SERVICES", "-j KUBE-FORWARD"];
const MAX_ELEMENTS: u32 = 1 << 20;
const PROBE_CHAIN: &str = "EDGEGATE-PROBE";

#[derive(Clone, Copy, PartialEq, Eq)]
pub(in crate::relay) enum Iptables {
    /// Whichever kind the command `iptables` is.
    Default,
    Legacy,
}

impl Iptables {
    /// Writes the rules into a chain that no packet passes, since only the kernel knows which extensions it has.
    pub(super) async fn probe(self, rules: &Ruleset) -> anyhow::Result<()> {
        let (sample, steers) = (&rules.sample(), rules.steering.is_some());
        self.listing(Family::V4, "nat").await?;
        for family in [Family::V4].into_iter().chain((steers && has_ipv6()).then_some(Family::V6)) {
            let set = format!("{}-probe", set_name(family));
            run("ipset", &["restore", "-exist"], &format!("create {set} {}\n", set_kind(family))).await?;
            let mut tried = Ok(());
            for table in TABLES {
                let mut rules = rules_in(sample, family, table);
                rules.retain(|rule| !matches!(rule.action, Action::Jump(_)));
                let lines = rules.iter().filter_map(|rule| render_rule(rule, family, PROBE_CHAIN, &set, "probe"));
                let declaration = format!(":{PROBE_CHAIN} - [0:0]\n");
                let commands = format!("{declaration}{}\n", lines.collect::<Vec<_>>().join("\n"));
                tried = tried.and(self.restore(family, table, &commands).await);
                self.restore(family, table, &format!("{declaration}-X {PROBE_CHAIN}\n")).await.ok();
            }
            run("ipset", &["destroy", &set], "").await.ok();
            tried?;
        }
        Ok(())
    }

    /// Finds out what others on this host use legacy iptables for.
    pub(super) async fn host_rules() -> HostRules {
        let mut found = HostRules::default();
        for table in TABLES {
            if Self::Legacy.has_table(Family::V4, table).await {
                let listing = Self::Legacy.listing(Family::V4, table).await.unwrap_or_default();
                found.has_nat |=
                    table == "nat" && listing.lines().any(|it| it.starts_with("-A") && !it.contains(PREFIX));
                found.has_kubernetes |= listing.contains("-N KUBE-");
            }
        }
        found
    }

    pub(super) async fn has_guard(self) -> bool {
        self.has_table(Family::V4, "filter").await
            && self.listing(Family::V4, "filter").await.is_ok_and(|it| it.contains(&chain_name(Chain::Guard)))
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
        Ok(())
    }

    /// Fails for the first address of a family, whose set and chains do not exist yet.
    pub(super) async fn amend(difference: &Difference) -> anyhow::Result<()> {
        let line = |verb, target| format!("{verb} {} {}\n", set_name(Family::of(target)), element(target));
        let added = difference.added.iter().map(|target| line("add", target));
        let script: String = added.chain(difference.removed.iter().map(|target| line("del", target))).collect();
        run("ipset", &["restore", "-exist"], &script).await.map(drop)
    }

    pub(super) async fn is_intact(self, rules: &Ruleset) -> bool {
        let mut intact = true;
        for family in Family::BOTH.into_iter().filter(|family| is_needed(rules, *family)) {
            for table in TABLES {
                let wanted = rules_in(rules, family, table);
                intact &= wanted.is_empty()
                    || self.listing(family, table).await.is_ok_and(|listing| {
                        listing.matches(&stamp_of(rules)).count() == wanted.len()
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
        for table in TABLES.into_iter().rev() {
            self.replace_chains(family, table, None).await?;
        }
        run("ipset", &["destroy", &set], "").await.map(drop)
    }

    async fn replace_chains(self, family: Family, table: &str, rules: Option<&Ruleset>) -> anyhow::Result<()> {
        if rules.is_none() && !self.has_table(family, table).await {
            return Ok(());
        }
        let commands = render_chains(rules, family, table, &self.listing(family, table).await?);
        if !commands.is_empty() {
            self.restore(family, table, &commands).await?;
        }
        Ok(())
    }

    /// Without `--noflush`, everyone's rules would go.
    async fn restore(self, family: Family, table: &str, commands: &str) -> anyhow::Result<()> {
        let restore = format!("{}-restore", self.program(family));
        run(&restore, &["--noflush", "--wait"], &format!("*{table}\n{commands}COMMIT\n")).await.map(drop)
    }

    /// On some hosts the command `iptables` is the legacy one.
    pub(super) async fn is_legacy(self) -> bool {
        self == Self::Legacy
            || run("iptables", &["--version"], "").await.is_ok_and(|version| !version.contains("nf_tables"))
    }

    pub(super) async fn is_the_same_as(self, other: Option<Self>) -> bool {
        match other {
            Some(other) if other != self => Self::Default.is_legacy().await,
            other => other.is_some(),
        }
    }

    /// Listing a legacy table would create it, on a host that may not use legacy iptables at all.
    pub(super) async fn has_table(self, family: Family, table: &str) -> bool {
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

fn set_kind(family: Family) -> String {
    format!("hash:ip,port family {} maxelem {MAX_ELEMENTS}", if family == Family::V4 { "inet" } else { "inet6" })
}

fn render_set(rules: &Ruleset, family: Family) -> String {
    let set = set_name(family);
    let kind = set_kind(family);
    let additions: Vec<_> =
        rules.targets(family).map(|target| format!("add {set}-next {}\n", element(target))).collect();
    format!(
        "create {set} {kind}\ncreate {set}-next {kind}\nflush {set}-next\n{}swap {set}-next {set}\ndestroy {set}-next\n",
        additions.concat()
    )
}

fn rules_in(ruleset: &Ruleset, family: Family, table: &str) -> Vec<Rule> {
    let is_ours = |rule: &Rule| rule.chain.table() == table && render_rule(rule, family, "", "", "").is_some();
    rules_of(ruleset, family).into_iter().filter(is_ours).collect()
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
        let stamp = stamp_of(ruleset);
        let render = |rule: &Rule| render_rule(rule, family, &chain_name(rule.chain), &set_name(family), &stamp);
        lines.extend(rules.iter().filter_map(render));
    }
    lines.extend(unwanted.iter().map(|name| format!("-X {name}")));
    lines.into_iter().map(|line| line + "\n").collect()
}

/// `None` for a rule that iptables cannot express.
fn render_rule(rule: &Rule, family: Family, chain: &str, set: &str, stamp: &str) -> Option<String> {
    let matches = rule.matches.iter().map(|condition| {
        Some(match condition {
            Match::To(range) => format!("-d {range}"),
            Match::ToPort(port) => format!("-m tcp --dport {port}"),
            Match::ToThisHost => "-m addrtype --dst-type LOCAL".into(),
            Match::ToTarget => format!("-m set --match-set {set} dst,dst"),
            Match::From(range) => format!("-s {range}"),
            Match::FromPort(port) => format!("-m tcp --sport {port}"),
            // The rules that refuse a connection for want of a relay are not needed, since TPROXY drops it.
            Match::WasTo(_) | Match::WasToPort(_) | Match::WasToTarget => return None,
            Match::GoesToPort(port) => format!("-m conntrack --ctreplsrcport {port}"),
            Match::IsSyn => "-m tcp --tcp-flags SYN,ACK SYN".into(),
            Match::IsNoSyn => "-m tcp ! --tcp-flags SYN,ACK SYN".into(),
            Match::IsReply => "-m conntrack --ctdir REPLY".into(),
            Match::IsTranslated => "-m conntrack --ctstate DNAT".into(),
            Match::IsUntranslated => "-m conntrack ! --ctstate DNAT".into(),
            Match::IsFromBridge => "-m physdev --physdev-is-in".into(),
            Match::HasSocket => "-m socket".into(),
            Match::IsRelays => "-m socket --transparent --nowildcard".into(),
        })
    });
    let action = match rule.action {
        Action::Redirect(port) => format!("-j REDIRECT --to-ports {port}"),
        Action::Translate(address) => format!("-j DNAT --to-destination {address}"),
        Action::TranslatePort(port) => format!("-j DNAT --to-destination :{port}"),
        Action::Divert(port) => format!("-j TPROXY --on-ip {} --on-port {port}", family.loopback()),
        Action::SetPort(_) => return None,
        Action::Reset => "-j REJECT --reject-with tcp-reset".into(),
        Action::Jump(chain) => format!("-j {}", chain_name(chain)),
        Action::Return => "-j RETURN".into(),
    };
    let matches = matches.collect::<Option<Vec<_>>>().filter(|_| !rule.chain.disguises())?.join(" ");
    Some(format!("-A {chain} -p tcp {matches} -m comment --comment {stamp} {action}"))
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
