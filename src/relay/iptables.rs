//! The rules as two iptables chains a family, over an ipset that is swapped in whole.

use super::program::run;
use super::rules::{Difference, Family, Ruleset};

const HOOKS: [&str; 2] = ["OUTPUT", "PREROUTING"];
const KUBEEDGE_JUMP: &str = "-j TUNNEL-PORT";
const MAX_ELEMENTS: u32 = 1 << 20;

pub(super) struct Iptables {
    /// Empty for the host's default, or `-legacy`.
    pub variant: &'static str,
}

impl Iptables {
    pub(super) async fn probe(&self) -> anyhow::Result<()> {
        self.listing(Family::V4).await?;
        run("ipset", &["list", "-name"], "").await.map(drop)
    }

    pub(super) async fn apply(&self, rules: &Ruleset) -> anyhow::Result<()> {
        for family in Family::BOTH {
            if is_needed(rules, family) {
                run("ipset", &["restore", "-exist"], &render_set(rules, family)).await?;
                self.restore(family, &render_chains(rules, family, &self.listing(family).await?)).await?;
            } else {
                self.remove_family(family).await?;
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

    pub(super) async fn is_intact(&self, rules: &Ruleset) -> bool {
        let mut intact = true;
        for family in Family::BOTH.into_iter().filter(|family| is_needed(rules, *family)) {
            intact &= self.listing(family).await.is_ok_and(|listing| {
                HOOKS
                    .iter()
                    .all(|hook| jump_is_in_place(&listing, hook) && listing.contains(&format!("-A EDGEGATE-{hook} ")))
            });
            if let Some(sample) = rules.targets(family).next() {
                intact &= run("ipset", &["test", &set_name(family), &element(sample)], "").await.is_ok();
            }
        }
        intact
    }

    pub(super) async fn remove(&self) -> anyhow::Result<()> {
        self.remove_family(Family::V4).await.and(self.remove_family(Family::V6).await)
    }

    async fn remove_family(&self, family: Family) -> anyhow::Result<()> {
        let set = set_name(family);
        if !run("ipset", &["list", "-name"], "").await?.lines().any(|name| name == set) {
            return Ok(());
        }
        let listing = self.listing(family).await?;
        let chains = HOOKS.map(|hook| format!("{}-X EDGEGATE-{hook}\n", delete_jumps(&listing, hook)));
        self.restore(family, &chains.concat()).await?;
        run("ipset", &["destroy", &set], "").await.map(drop)
    }

    async fn listing(&self, family: Family) -> anyhow::Result<String> {
        run(&self.program(family), &["--wait", "-t", "nat", "-S"], "").await
    }

    /// Declaring a chain creates or empties it. Without `--noflush` everyone's rules would go.
    async fn restore(&self, family: Family, commands: &str) -> anyhow::Result<()> {
        let declarations = HOOKS.map(|hook| format!(":EDGEGATE-{hook} - [0:0]\n")).concat();
        let script = format!("*nat\n{declarations}{commands}COMMIT\n");
        run(&format!("{}-restore", self.program(family)), &["--noflush", "--wait"], &script).await.map(drop)
    }

    fn program(&self, family: Family) -> String {
        format!("{}tables{}", if family == Family::V4 { "ip" } else { "ip6" }, self.variant)
    }
}

/// A host without IPv6 has no working ip6tables.
fn is_needed(rules: &Ruleset, family: Family) -> bool {
    family == Family::V4 || rules.targets(family).next().is_some()
}

fn set_name(family: Family) -> String {
    format!("edgegate{}", family as u8)
}

fn element(target: &std::net::SocketAddr) -> String {
    format!("{},tcp:{}", target.ip(), target.port())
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

fn render_chains(rules: &Ruleset, family: Family, listing: &str) -> String {
    let redirect = format!("REDIRECT --to-ports {}", rules.port);
    let for_pods =
        rules.for_pods(family).map_or_else(|| redirect.clone(), |relay| format!("DNAT --to-destination {relay}"));
    let chains = HOOKS.into_iter().zip([redirect, for_pods]).map(|(hook, action)| {
        let rule = format!("-A EDGEGATE-{hook} -p tcp -m set --match-set {} dst,dst -j {action}\n", set_name(family));
        match jump_is_in_place(listing, hook) {
            true => rule,
            false => format!("{rule}{}-I {hook} -j EDGEGATE-{hook}\n", delete_jumps(listing, hook)),
        }
    });
    chains.collect()
}

fn jump(hook: &str) -> String {
    format!("-A {hook} -j EDGEGATE-{hook}")
}

fn delete_jumps(listing: &str, hook: &str) -> String {
    format!("-D {hook} -j EDGEGATE-{hook}\n").repeat(listing.lines().filter(|line| *line == jump(hook)).count())
}

/// The jump to our chain must exist exactly once, and come before KubeEdge's.
fn jump_is_in_place(listing: &str, hook: &str) -> bool {
    let (ours, in_hook) = (jump(hook), format!("-A {hook} "));
    let mut jumps =
        listing.lines().filter(|line| *line == ours || (line.starts_with(&in_hook) && line.ends_with(KUBEEDGE_JUMP)));
    jumps.next() == Some(&ours) && jumps.all(|line| line != ours)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_jump_that_is_doubled_or_behind_kubeedges_is_put_first_once() {
        let rules = Ruleset { targets: [].into(), port: 10007, host_addresses: Vec::new() };
        let (ours, theirs) =
            ("-A OUTPUT -j EDGEGATE-OUTPUT\n", "-A OUTPUT -m comment --comment \"x\" -j TUNNEL-PORT\n");
        for (listing, deletions, insertions) in
            [([ours, theirs], 0, 0), ([theirs, ours], 1, 1), ([ours, ours], 2, 1), ([theirs, ""], 0, 1)]
        {
            let script = render_chains(&rules, Family::V4, &listing.concat());
            assert_eq!(
                (script.matches("-D OUTPUT").count(), script.matches("-I OUTPUT").count()),
                (deletions, insertions)
            );
        }
    }
}
