//! Which gateway gets each of this relay's tunnels, so that all have about as many. It does no I/O.
//!
//! A followed log resumes only at the gateway that it began on. The relay cannot see a node's name, so an address
//! goes back to the gateway that it last used, unless that one has well over its share.

use std::collections::{HashMap, HashSet};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::net::IpAddr;
use std::sync::Arc;

use parking_lot::Mutex;

/// As many as a relay carries tunnels. Past it, all are forgotten.
const MAX_ADDRESSES: usize = 262_144;

/// The tunnels that this relay carries, by gateway.
#[derive(Default)]
pub(super) struct Balance(Mutex<Loads>);

#[derive(Default)]
struct Loads {
    tunnels: HashMap<IpAddr, usize>,
    last_used: HashMap<IpAddr, IpAddr>,
    shedding: HashSet<IpAddr>,
}

/// How many tunnels a gateway should have at most. Two bounds keep small changes from moving any.
struct Bounds {
    /// It gets no new address past this.
    full: usize,
    /// Past this it also loses the addresses that it has, until it is merely full.
    overfull: usize,
}

/// One tunnel's place at a gateway. Dropping it frees the place.
pub(super) struct Placement {
    balance: Arc<Balance>,
    edge: IpAddr,
    pub gateway: IpAddr,
}

impl Loads {
    fn of(&self, gateway: IpAddr) -> usize {
        self.tunnels.get(&gateway).copied().unwrap_or(0)
    }

    fn bounds(&self, gateways: &[IpAddr]) -> Bounds {
        let share = gateways.iter().map(|gateway| self.of(*gateway)).sum::<usize>() / gateways.len().max(1);
        Bounds { full: share + share / 64 + 4, overfull: share + share / 32 + 8 }
    }

    fn note_use(&mut self, edge: IpAddr, gateway: IpAddr) {
        if self.last_used.len() >= MAX_ADDRESSES {
            self.last_used.clear();
        }
        self.last_used.insert(edge, gateway);
    }
}

impl Balance {
    /// Chooses one of `gateways` for a tunnel from `edge`.
    pub(super) fn place(self: &Arc<Self>, edge: IpAddr, gateways: &[IpAddr]) -> Option<Placement> {
        let mut loads = self.0.lock();
        let Bounds { full, overfull } = loads.bounds(gateways);
        let has_room = |gateway: &IpAddr, bound| loads.of(*gateway) < bound && !loads.shedding.contains(gateway);
        let last = loads.last_used.get(&edge).filter(|last| gateways.contains(last) && has_room(last, overfull));
        // Every relay ranks the gateways alike, so an edge that comes through another one mostly keeps its gateway.
        let hasher = BuildHasherDefault::<DefaultHasher>::default();
        let by_rank =
            || gateways.iter().min_by_key(|gateway| (!has_room(gateway, full), hasher.hash_one((edge, gateway))));
        let gateway = *last.or_else(by_rank)?;
        *loads.tunnels.entry(gateway).or_default() += 1;
        loads.note_use(edge, gateway);
        Some(Placement { balance: self.clone(), edge, gateway })
    }

    /// Returns how many tunnels each gateway that has too many should end. It sets its own pace.
    pub(super) fn excess(&self, gateways: &[IpAddr]) -> Vec<(IpAddr, usize)> {
        let mut loads = self.0.lock();
        let Bounds { full, overfull } = loads.bounds(gateways);
        let has_too_many = |it: &IpAddr| loads.of(*it) > if loads.shedding.contains(it) { full } else { overfull };
        loads.shedding = gateways.iter().copied().filter(has_too_many).collect();
        loads.shedding.iter().map(|gateway| (*gateway, loads.of(*gateway) - full)).collect()
    }
}

impl Drop for Placement {
    fn drop(&mut self) {
        let mut loads = self.balance.0.lock();
        match loads.tunnels.get_mut(&self.gateway) {
            Some(count @ 2..) => *count -= 1,
            _ => drop(loads.tunnels.remove(&self.gateway)),
        }
        // Of many edges behind one address, the next to dial is most likely this one.
        loads.note_use(self.edge, self.gateway);
    }
}

#[cfg(test)]
mod tests {
    use std::net::Ipv4Addr;

    use super::*;

    fn ip(number: u32) -> IpAddr {
        Ipv4Addr::from_bits(number).into()
    }

    /// Places 9,000 edges, which have this many addresses among them.
    fn fleet(addresses: u32, gateways: &[IpAddr]) -> (Arc<Balance>, Vec<Placement>) {
        let balance = Arc::<Balance>::default();
        let tunnels = (0..9000).map(|edge| balance.place(ip(1000 + edge % addresses), gateways).unwrap()).collect();
        (balance, tunnels)
    }

    /// Ends up to `most` of a gateway's tunnels, and has their edges dial again.
    fn redial(balance: &Arc<Balance>, tunnels: &mut Vec<Placement>, from: IpAddr, most: usize, gateways: &[IpAddr]) {
        let edges: Vec<_> = tunnels.extract_if(.., |it| it.gateway == from).take(most).map(|it| it.edge).collect();
        tunnels.extend(edges.into_iter().map(|edge| balance.place(edge, gateways).unwrap()));
    }

    #[track_caller]
    fn assert_even(tunnels: &[Placement], gateways: &[IpAddr]) {
        let counts: Vec<_> = gateways.iter().map(|at| tunnels.iter().filter(|it| it.gateway == *at).count()).collect();
        assert!(counts.iter().all(|count| (2700..=3300).contains(count)), "{counts:?}");
    }

    #[test]
    fn tunnels_spread_evenly_and_even_out_again_after_a_restart() {
        let gateways = [1, 2, 3].map(ip);
        for addresses in [9000, 300, 1] {
            let (balance, mut tunnels) = fleet(addresses, &gateways);
            assert_even(&tunnels, &gateways);
            redial(&balance, &mut tunnels, ip(3), usize::MAX, &gateways[..2]);
            assert!(tunnels.iter().all(|it| it.gateway != ip(3)));
            for _ in 0..20 {
                for (gateway, count) in balance.excess(&gateways) {
                    redial(&balance, &mut tunnels, gateway, count.min(100), &gateways);
                }
            }
            assert_even(&tunnels, &gateways);
            assert_eq!(balance.excess(&gateways), []);
        }
    }

    #[test]
    fn after_a_rollout_an_edge_that_drops_comes_back_to_its_gateway() {
        for addresses in [9000, 1] {
            let mut gateways = [1, 2, 3].map(ip);
            let (balance, mut tunnels) = fleet(addresses, &gateways);
            for turn in 0..3 {
                let old = std::mem::replace(&mut gateways[turn], ip(11 + u32::try_from(turn).unwrap()));
                redial(&balance, &mut tunnels, old, usize::MAX, &gateways);
            }
            assert_even(&tunnels, &gateways);
            for _ in 0..9000 {
                let (edge, gateway) = (tunnels[0].edge, tunnels.remove(0).gateway);
                tunnels.push(balance.place(edge, &gateways).unwrap());
                assert_eq!(tunnels[8999].gateway, gateway);
            }
        }
    }
}
